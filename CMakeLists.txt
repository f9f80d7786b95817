cmake_minimum_required(VERSION 4.4)
project(
  mixmla
  VERSION 0.1.0
  DESCRIPTION "MLA decode attention over bf16, fp8 and mxfp4 caches"
  LANGUAGES CXX)

# Cross toolchains are released later than native ones, so their version is not checked.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16
   AND NOT CMAKE_CROSSCOMPILING)
  message(FATAL_ERROR "mixmla needs GCC 16 or later, and ${CMAKE_CXX_COMPILER} is "
                      "${CMAKE_CXX_COMPILER_VERSION}. Set CXX to choose another compiler.")
endif()

# Not check_language: an nvcc that rejects its host compiler must be an error, not a CPU-only build.
if(NOT DEFINED MIXMLA_CUDA AND NOT MIXMLA_HIP)
  find_package(CUDAToolkit QUIET)
endif()
if(NOT DEFINED MIXMLA_HIP AND NOT DEFINED MIXMLA_CUDA AND NOT CUDAToolkit_FOUND)
  find_program(MIXMLA_HIPCONFIG hipconfig)
  if(MIXMLA_HIPCONFIG)
    set(hip_default ON)
  endif()
endif()

option(MIXMLA_CUDA "Build the CUDA back end (on when nvcc is found)" ${CUDAToolkit_FOUND})
option(MIXMLA_UNTESTED_KERNELS "Build the CUDA kernels that have not passed every GPU check"
       $ENV{MIXMLA_UNTESTED_KERNELS})
option(MIXMLA_HIP "Build the HIP back end (on when hipconfig is found, and not nvcc)" ${hip_default})
option(MIXMLA_PYTHON "Build the library that the Python package loads" OFF)
option(MIXMLA_TESTS "Build the C++ tests" OFF)
option(MIXMLA_HIP_SIMULATOR "Build the tests' CPU simulator of the HIP back end" OFF)
option(MIXMLA_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(MIXMLA_STRICT "Fail on a compiler warning or a register spill" OFF)

if(MIXMLA_CUDA AND MIXMLA_HIP)
  message(FATAL_ERROR "MIXMLA_CUDA and MIXMLA_HIP: got both ON, expected at most one")
endif()

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# The enumerators of Format. Each has its own GPU translation units.
set(MIXMLA_FORMATS bf16 fp16 fp8 mxfp4 fp8_block)

# Build settings shared by this project's targets, and not exported.
add_library(mixmla_internal INTERFACE)
target_include_directories(mixmla_internal INTERFACE include src)
target_compile_definitions(mixmla_internal INTERFACE MIXMLA_WITH_CUDA=$<BOOL:${MIXMLA_CUDA}>)
target_compile_options(
  mixmla_internal
  INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;$<$<BOOL:${MIXMLA_STRICT}>:-Werror>>")
if(MIXMLA_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(mixmla_internal INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${sanitizers}>")
  target_link_options(mixmla_internal INTERFACE ${sanitizers})
endif()

if(MIXMLA_CUDA)
  include(cmake/cuda.cmake)
elseif(MIXMLA_HIP)
  include(cmake/hip.cmake)
endif()
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(mixmla STATIC)
add_library(mixmla::mixmla ALIAS mixmla)
file(GLOB public_headers include/mixmla/*.hpp)
target_sources(mixmla PUBLIC FILE_SET HEADERS BASE_DIRS include FILES ${public_headers})
# The public headers use only C++20, so that CUDA files can include them.
target_compile_features(mixmla PUBLIC cxx_std_20)
target_link_libraries(mixmla PRIVATE $<BUILD_LOCAL_INTERFACE:mixmla_internal> OpenMP::OpenMP_CXX)

add_subdirectory(src/api)
add_subdirectory(src/cpu)
if(MIXMLA_CUDA)
  target_link_libraries(mixmla PRIVATE CUDA::cudart_static)
  if(MIXMLA_UNTESTED_KERNELS)
    add_subdirectory(src/cuda)
  else()
    add_subdirectory(src/cuda_released)
  endif()
elseif(MIXMLA_HIP)
  add_subdirectory(src/hip)
endif()
if(MIXMLA_PYTHON)
  add_subdirectory(src/python)
endif()
if(MIXMLA_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(MIXMLA_HIP_SIMULATOR)
  add_subdirectory(tests/hip)
endif()

include(cmake/install.cmake)
