# ADVMIMO_CUDA=AUTO: builds the CUDA module in a CMake run of its own, so that no failure of the
# toolkit, in configuring, compiling or linking, stops the install. Sets `cuda_missing` on one.
set(attempt ${PROJECT_BINARY_DIR}/cuda_attempt)

set(settings "")
get_cmake_property(names CACHE_VARIABLES)
list(APPEND names CMAKE_CUDA_ARCHITECTURES CMAKE_CUDA_COMPILER)
foreach(name IN LISTS names)
  get_property(type CACHE ${name} PROPERTY TYPE)
  if(DEFINED ${name} AND NOT type MATCHES "^(INTERNAL|STATIC)$")
    string(APPEND settings "set(${name} [==[${${name}}]==] CACHE STRING \"\" FORCE)\n")
  endif()
endforeach()
file(WRITE ${attempt}/settings.cmake "${settings}")

message(STATUS "Building the CUDA kernels")
execute_process(
  COMMAND ${CMAKE_COMMAND} -S ${PROJECT_SOURCE_DIR} -B ${attempt} -G ${CMAKE_GENERATOR}
          -C ${attempt}/settings.cmake -DADVMIMO_CUDA=ON
          -DCMAKE_LIBRARY_OUTPUT_DIRECTORY=${attempt}/module
  RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
if(NOT failed)
  execute_process(COMMAND ${CMAKE_COMMAND} --build ${attempt} --target _cuda
    RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
endif()

if(failed)
  set(cuda_missing "the CUDA build failed; reinstall with -Ccmake.define.ADVMIMO_CUDA=ON to see why")
  message(WARNING "advmimo will have no CUDA kernels, because their build failed:\n${log}")
else()
  file(GLOB_RECURSE module ${attempt}/module/_cuda.*)
  install(PROGRAMS ${module} DESTINATION advmimo)
endif()
