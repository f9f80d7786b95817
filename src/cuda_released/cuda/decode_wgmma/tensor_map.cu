#include "cuda_released/cuda/decode_wgmma/tensor_map.cuh"

#include "cuda_released/core/formats/formats.hpp"
#include "cuda_released/cuda/launch.cuh"

namespace mixmla::released::cuda::decode_wgmma {
namespace {

/// Resolved through the CUDA runtime, so that the library loads on a machine with no driver.
auto* get_encode_function() {
  constexpr unsigned kMinCudaVersion = 12000;
  void* function = nullptr;
  check_status(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function,
                                                kMinCudaVersion, cudaEnableDefault),
               "looking up cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

bool has_contiguous_runs(const core::DecodeParams& call, BoxShape shape) {
  const int page_size = call.cache.page_size;
  if (call.index.kind == core::Index::Kind::top_k) return false;
  return page_size % shape.tokens == 0 ||
         (page_size == 1 && call.index.kind == core::Index::Kind::ragged);
}

}  // namespace

bool make_tensor_map(const core::DecodeParams& call, BoxShape shape, CUtensorMap& tensor_map) {
  if (!has_contiguous_runs(call, shape)) return false;
  const core::Cache& cache = call.cache;
  const int row_bytes = core::get_format_info(cache.format).get_row_bytes(cache.get_dims());
  static auto* const encode = get_encode_function();
  const bool has_unit_pages = cache.page_size == 1;
  const cuuint64_t sizes[] = {cuuint64_t(row_bytes / kBoxColumnBytes),
                              cuuint64_t(has_unit_pages ? cache.num_pages : cache.page_size),
                              cuuint64_t(has_unit_pages ? 1 : cache.num_pages)};
  const cuuint64_t stride_bytes[] = {
      cuuint64_t(has_unit_pages ? cache.page_stride : cache.row_stride),
      cuuint64_t(cache.page_stride)};
  const cuuint32_t box[] = {cuuint32_t(shape.columns), cuuint32_t(shape.tokens), 1};
  const cuuint32_t element_strides[] = {1, 1, 1};
  return encode(&tensor_map, CU_TENSOR_MAP_DATA_TYPE_UINT32, 3, cache.data, sizes, stride_bytes,
                box, element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE,
                shape.swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace mixmla::released::cuda::decode_wgmma
