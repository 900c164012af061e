find_package(Threads REQUIRED)
pybind11_add_module(_cpu NO_EXTRAS module.cpp instruction_sets.cpp launch.cpp packing.cpp
  graph/launch.cpp graph/packed_program.cpp
  bound/packed_network.cpp bound/rows.cpp bound/input_case.cpp bound/input_search.cpp
  bound/branching.cpp bound/reduction.cpp images/launch.cpp training/launch.cpp)
target_link_libraries(_cpu PRIVATE Threads::Threads)

function(add_instruction_set name vector_bytes)
  add_library(kernels_${name} OBJECT kernels.cpp bound/kernels.cpp bound/case_tile.cpp
    images/kernels.cpp training/kernels.cpp)
  target_compile_definitions(kernels_${name} PRIVATE
    ADVMIMO_ISA=${name} ADVMIMO_KERNELS=${name}_kernels ADVMIMO_VECTOR_BYTES=${vector_bytes})
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  target_link_libraries(_cpu PRIVATE kernels_${name})
endfunction()

add_instruction_set(baseline 16)

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" ADVMIMO_X86)
if(ADVMIMO_X86)
  target_compile_definitions(_cpu PRIVATE ADVMIMO_X86)
  add_instruction_set(avx2 32 -mavx2 -mfma)
  if(ADVMIMO_CHECKED)
    # The same 16-lane code, split by the compiler into narrower instructions.
    target_compile_definitions(_cpu PRIVATE ADVMIMO_PORTABLE_AVX512)
    add_instruction_set(avx512 64)
  else()
    add_instruction_set(avx512 64 -mavx512f -mavx2 -mfma)
  endif()
endif()

install(TARGETS _cpu LIBRARY DESTINATION advmimo)
