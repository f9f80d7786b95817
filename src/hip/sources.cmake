# Sets `hip_sources` and `hip_options`, for the library and for the tests' simulator.

file(GLOB hip_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cu
     ${PROJECT_SOURCE_DIR}/src/gpu/host/*.cu)
foreach(format IN LISTS MIXMLA_FORMATS)
  configure_file(${CMAKE_CURRENT_LIST_DIR}/instantiate_decode.cu.in decode_mfma_${format}.cu @ONLY)
  list(APPEND hip_sources ${CMAKE_CURRENT_BINARY_DIR}/decode_mfma_${format}.cu)
endforeach()

# HIP's __fmul_rn is a plain product, which contraction would fuse. The kernels read one buffer
# through several types, as CUDA code may.
set(hip_options -ffp-contract=off -fno-strict-aliasing)
