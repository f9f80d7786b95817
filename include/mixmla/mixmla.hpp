// Multi-head latent attention for decoding, over 16-bit, fp8 and mxfp4 caches.
//
// A call runs on the device of its tensors. On a GPU it is enqueued on `stream` and does not
// synchronize. Invalid input throws std::invalid_argument before anything is written; a CUDA error
// throws std::runtime_error. docs/cpp.md is the manual.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <optional>
#include <stdexcept>
#include <string_view>
#include <variant>
#include <vector>

#include "mixmla/tensor.hpp"
#include "mixmla/types.hpp"

namespace mixmla {

/// Thrown for a tensor with an invalid element type.
class TypeError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// A cudaStream_t or a hipStream_t. The CPU ignores it.
using Stream = void*;

inline constexpr std::int64_t kMaxHeads = 1 << 10;
inline constexpr std::int64_t kMaxBatch = 1 << 22;      ///< requests, and also query tokens
inline constexpr std::int64_t kMaxQueryRows = 1 << 27;  ///< query tokens x heads
inline constexpr std::int64_t kMaxLength = 1 << 30;     ///< cache tokens of one request
inline constexpr std::int64_t kMaxPageSize = 1 << 24;
inline constexpr std::int64_t kMaxSlots = INT32_MAX;  ///< pages x page size
inline constexpr std::int64_t kMaxRanks = 1 << 16;

/// Returns the name that PyTorch uses, such as "bfloat16".
std::string_view get_dtype_name(DType dtype);

// Caches

/// One row per past token: `latent_dim` latent values, then the RoPE values. A row's slot is
/// page * page_size + offset.
struct Cache {
  Tensor data;  ///< [slots, row], [pages, page_size, row] or [pages, page_size, 1, row]
  Format format;
  /// fp8: one fp32. mxfp4: e8m0 [slots, blocks] or [pages, page_size, blocks], at any strides.
  std::optional<Tensor> scale{};
  int latent_dim = 512;
};

/// The properties of a format that do not depend on the row dimensions.
struct FormatProperties {
  Format format;
  std::string_view name;
  DType element_dtype;          ///< of the encoded values
  DType storage_dtype;          ///< of a new `Cache::data`; `element_dtype` is also accepted
  bool has_per_tensor_scale;    ///< `Cache::scale` is one fp32
  bool has_block_scale_tensor;  ///< `Cache::scale` holds one byte per block of a row
  std::vector<std::array<int, 2>> supported_dims;  ///< each is {latent_dim, rope_dim}
};

std::vector<FormatProperties> get_formats();

/// The storage of one token.
struct RowLayout {
  DType dtype;       ///< of `Cache::data`
  int elements;      ///< the last dimension of `Cache::data`
  int block_scales;  ///< the last dimension of a block scale tensor; otherwise 0
};

RowLayout row_layout(Format format, int latent_dim = 512, int rope_dim = 64);

/// Validates the cache and returns latent_dim + rope_dim.
int row_width(const Cache& cache);

/// Returns the enumerator with this name.
Format parse_format(std::string_view name);

/// Encodes rows[i] into slot slots[i]. `rows` is [n, width] or [n, 1, width] of bf16, fp16 or fp32.
/// `slots` is int32 or int64 [n] and distinct; -1 is skipped.
void append(const Cache& cache, const Tensor& rows, const Tensor& slots, Stream stream = nullptr);

/// Decodes slot slots[i] into rows[i]; -1 gives zeros.
void gather(const Cache& cache, const Tensor& slots, const Tensor& rows, Stream stream = nullptr);

/// Fills every slot from `rows`, whose shape is like that of `Cache::data`. For fp8 it also
/// computes and writes the scale.
void quantize(const Cache& cache, const Tensor& rows, Stream stream = nullptr);

// Indexes: which slots each request attends to. All their tensors are int32.

/// Request b owns the slots from kv_indptr[b] up to kv_indptr[b + 1].
struct Ragged {
  Tensor kv_indptr;
};

/// Request b owns the first lengths[b] slots of the pages in table[b].
struct BlockTable {
  Tensor table;
  Tensor lengths;
};

/// Request b owns the pages from pages[indptr[b]] up to pages[indptr[b + 1]], and last_page_len[b]
/// slots of the last. At page size 1 `last_page_len` is unused.
struct PageList {
  Tensor indptr;
  Tensor pages;
  std::optional<Tensor> last_page_len{};
};

/// Query token t attends to the slots in slots[t], with no mask; -1 is skipped.
struct TopK {
  Tensor slots;
  bool skip_out_of_range = false;  ///< also skip every other slot outside the cache
};

using Index = std::variant<Ragged, BlockTable, PageList, TopK>;

// Attention

/// bf16, fp16 or e4m3 queries, with any token and head strides.
struct Query {
  Tensor values;  ///< [tokens, heads, width], or only the latent columns when `rope` is given
  std::optional<Tensor> rope{};
};

/// The cache holds every `ranks`-th token of each request, from token `rank` on.
struct Shard {
  int rank;
  int ranks;
  Tensor global_lengths;  ///< int32 [batch]: each request's length over all ranks
};

struct DecodeOptions {
  float softmax_scale = 0;  ///< required
  /// int32 [batch + 1], from 0. Without it each request has tokens / batch query tokens.
  std::optional<Tensor> q_indptr{};
  int max_q_len = 0;                ///< a bound on those counts, or 0; it only selects the kernel
  std::optional<Tensor> q_scale{};  ///< one fp32, with an e4m3 query
  bool causal = true;               ///< a request's queries are its last tokens
  std::optional<Tensor> sinks{};    ///< fp32 [heads]; exp(sink) joins the denominator of `out`
  bool batch_invariant = false;     ///< a request's bits do not depend on the rest of the batch
  std::optional<Shard> shard{};
};

struct Output {
  Tensor out;                   ///< [tokens, heads, latent_dim]
  std::optional<Tensor> lse{};  ///< contiguous fp32 [tokens, heads]; base e
};

/// The workspace size for this call. Reads no tensor's contents.
std::size_t workspace_bytes(const Query& q, const Cache& cache, const Index& index,
                            const DecodeOptions& options);

/// A size sufficient for every call on the CPU, and every call without batch_invariant on a GPU.
std::size_t workspace_bytes(Device device);

/// Initializes a workspace, once, for any number of non-concurrent calls. It is a contiguous uint8
/// vector, aligned on a GPU to 256 bytes. Returns the size of the prefix that the caller must not
/// modify afterwards; the rest may be overwritten between calls.
std::size_t prepare_workspace(const Tensor& workspace, Stream stream = nullptr);

/// out = softmax(softmax_scale * K q) K[:, :latent_dim]. It is fp16 for an fp16 query, else bf16.
/// A query that sees no token gets out = 0 and lse = -inf.
void decode(const Query& q, const Cache& cache, const Index& index, const DecodeOptions& options,
            const Output& output, const Tensor& workspace, Stream stream = nullptr);

/// The same with the default workspace, which is safe for any threads, streams and graphs. The
/// library retains memory per CPU thread and per GPU stream. A GPU call may also take one temporary
/// from `allocator`, and deallocates it as soon as the kernels are enqueued, so `allocator` must
/// provide device memory in the order of `stream`, like cudaMallocAsync and cudaFreeAsync.
void decode(const Query& q, const Cache& cache, const Index& index, const DecodeOptions& options,
            const Output& output, std::pmr::memory_resource& allocator, Stream stream = nullptr);

/// Results over disjoint sets of tokens, computed without sinks.
struct Parts {
  Tensor outs;                    ///< bf16, fp16 or fp32 [parts, tokens, heads, latent_dim]
  Tensor lses;                    ///< fp32 [parts, tokens, heads]; -inf or +inf marks an empty part
  std::optional<Tensor> sinks{};  ///< fp32 [heads], applied to the merged result
};

/// The result over the union of the parts' tokens, in the parts' element type.
void merge(const Parts& parts, const Output& output, Stream stream = nullptr);

}  // namespace mixmla
