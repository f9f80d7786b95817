# Enables HIP, and finds its runtime library.

set(CMAKE_HIP_ARCHITECTURES "gfx942;gfx950" CACHE STRING "The GPUs to compile for")
foreach(architecture IN LISTS CMAKE_HIP_ARCHITECTURES)
  if(NOT architecture MATCHES "^gfx(942|950)(:|$)")
    message(FATAL_ERROR "CMAKE_HIP_ARCHITECTURES: got ${architecture}, expected gfx942 or gfx950")
  endif()
endforeach()
message(STATUS "mixmla: HIP architectures ${CMAKE_HIP_ARCHITECTURES}")

set(CMAKE_HIP_STANDARD 23)
set(CMAKE_HIP_EXTENSIONS OFF)
set(CMAKE_HIP_VISIBILITY_PRESET hidden)
set(CMAKE_HIP_RUNTIME_LIBRARY None) # the library links MIXMLA_HIP_RUNTIME
enable_language(HIP)

# The C++ compiler links every target, with its own C++ runtime.
set(CMAKE_HIP_LINKER_PREFERENCE_PROPAGATES OFF)
set(CMAKE_HIP_IMPLICIT_LINK_DIRECTORIES "")
set(CMAKE_HIP_IMPLICIT_LINK_LIBRARIES "")
find_library(MIXMLA_HIP_RUNTIME amdhip64 HINTS ${CMAKE_HIP_COMPILER_ROCM_ROOT}/lib REQUIRED)
