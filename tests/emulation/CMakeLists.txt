# The CUDA module from its own source, compiled as C++ against the stand-in headers here.
set(cuda ${PROJECT_SOURCE_DIR}/csrc/cuda)
set_source_files_properties(${cuda}/launch.cu PROPERTIES LANGUAGE CXX)
pybind11_add_module(_cuda NO_EXTRAS
  ${cuda}/module.cpp ${cuda}/plan.cpp ${cuda}/estimate.cpp ${cuda}/launch.cu emulation.cpp)
target_include_directories(_cuda PRIVATE .)
target_compile_options(_cuda PRIVATE -Wno-unknown-pragmas -fno-strict-aliasing)
