pybind11_add_module(_cuda NO_EXTRAS module.cpp plan.cpp estimate.cpp launch.cu)
# The static runtime loads without a driver, and does not depend on torch's CUDA version.
set_target_properties(_cuda PROPERTIES
  CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
# No fusing but where the source asks for it, so that every shape of tile rounds alike.
set(device_flags --fmad=false)
if(ADVMIMO_WERROR)
  list(APPEND device_flags -Werror=all-warnings
    -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error,--verbose)
endif()
target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${device_flags}>")
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
endif()
install(TARGETS _cuda LIBRARY DESTINATION advmimo)
