# Enables CUDA and resolves CMAKE_CUDA_ARCHITECTURES.

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES native CACHE STRING "The GPUs to compile for")
endif()
# CUDA 13.0's nvcc supports no later standard, which limits src/core to C++20 too.
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY None) # the targets link CUDA::cudart_static

find_package(CUDAToolkit 13 REQUIRED)
# find_package also searches /usr/local/cuda, which enable_language does not.
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
block(SCOPE_FOR VARIABLES)
  include(${CMAKE_CURRENT_LIST_DIR}/cuda_host_compiler.cmake)
endblock()
enable_language(CUDA)

# nvcc's host compiler may be an older GCC, whose C++ runtime must not be the one that is linked.
set(CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES "")
set(CMAKE_CUDA_IMPLICIT_LINK_LIBRARIES "")

if(CMAKE_CUDA_ARCHITECTURES STREQUAL "native")
  if(CMAKE_CUDA_ARCHITECTURES_NATIVE MATCHES "^[0-9]")
    set(CMAKE_CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
  else()
    set(CMAKE_CUDA_ARCHITECTURES 90)
  endif()
endif()
# WGMMA needs the architecture-specific target sm_90a, whose PTX runs on no other GPU.
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90a?(-real)?$" "90a-real")
message(STATUS "mixmla: CUDA architectures ${CMAKE_CUDA_ARCHITECTURES}")

set(cuda_options --expt-relaxed-constexpr)
if(MIXMLA_STRICT)
  list(APPEND cuda_options -Xptxas=-warn-spills,-warn-lmem-usage,-Werror)
endif()
target_compile_options(mixmla_internal INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")
