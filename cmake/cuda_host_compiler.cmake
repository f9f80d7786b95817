# Sets CMAKE_CUDA_HOST_COMPILER if nvcc rejects its default host compiler, as every nvcc before 13.4
# rejects GCC 16. A host compiler that the user has named is never replaced.

set(cuda_flags "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")
if(CMAKE_CUDA_HOST_COMPILER OR NOT "$ENV{CUDAHOSTCXX}$ENV{NVCC_CCBIN}" STREQUAL ""
   OR "${cuda_flags} $ENV{NVCC_PREPEND_FLAGS} $ENV{NVCC_APPEND_FLAGS}" MATCHES
      "-ccbin|--compiler-bindir")
  return()
endif()

set(probe_source ${PROJECT_BINARY_DIR}/host_compiler_probe.cu)
file(WRITE ${probe_source} "#if __GNUC__ < 11\n#error GCC 11 or later is required\n#endif\n")
separate_arguments(cuda_flags UNIX_COMMAND "${cuda_flags}")
set(probe_command ${CUDAToolkit_NVCC_EXECUTABLE} ${cuda_flags} --preprocess ${probe_source})

execute_process(COMMAND ${probe_command} RESULT_VARIABLE probe_status OUTPUT_QUIET
                ERROR_VARIABLE probe_error)
if(probe_status EQUAL 0)
  return()
endif()

function(mixmla_validate_host_compiler is_valid compiler)
  execute_process(COMMAND ${probe_command} -ccbin ${compiler} RESULT_VARIABLE status OUTPUT_QUIET
                  ERROR_QUIET)
  if(NOT status EQUAL 0)
    set(${is_valid} FALSE PARENT_SCOPE)
  endif()
endfunction()

file(GLOB toolset_directories /opt/rh/gcc-toolset-*/root/usr/bin)
find_program(CMAKE_CUDA_HOST_COMPILER NAMES g++-15 g++-14 g++-13 g++-12 g++-11 g++
             PATHS ${toolset_directories} VALIDATOR mixmla_validate_host_compiler)
if(NOT CMAKE_CUDA_HOST_COMPILER)
  unset(CMAKE_CUDA_HOST_COMPILER CACHE)
  message(
    FATAL_ERROR
      "nvcc ${CUDAToolkit_VERSION} accepts none of the installed host compilers. Install one of "
      "g++-11 to g++-15 beside GCC 16, or CUDA 13.4 or later. To use a compiler that is not on "
      "PATH, set CUDAHOSTCXX; to build for the CPU only, set MIXMLA_CUDA=OFF.\n"
      "With its default host compiler, ${CUDAToolkit_NVCC_EXECUTABLE} reported:\n${probe_error}")
endif()
message(STATUS "mixmla: CUDA host compiler ${CMAKE_CUDA_HOST_COMPILER}")
