// The functions that python/mixmla/_library.py loads. Each parses its positional arguments and
// leaves their validation to the C++ API.

#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <exception>
#include <format>
#include <ranges>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "mixmla/mixmla.hpp"
#include "python/arguments.hpp"
#include "python/batched_tensors.hpp"
#include "python/dlpack.hpp"
#include "python/errors.hpp"
#include "python/torch_allocator.hpp"

namespace mixmla::python {
namespace {

/// PyTorch's current stream, which tvm-ffi records when it converts a GPU tensor.
Stream get_current_stream(Device device) {
  if (device.kind == Device::Kind::cpu) return nullptr;
  return TVMFFIEnvGetStream(to_dlpack(device).device_type, device.index);
}

// tvm-ffi converts an int several times as fast as a str. So the decode functions also take the ID
// of a format or of an index class in place of its name.

enum class IndexId : std::uint8_t { ragged, block_table, page_list, top_k, lenient_top_k };
constexpr auto kIndexNames =
    std::to_array<std::string_view>({"Ragged", "BlockTable", "PageList", "TopK", "LenientTopK"});

Format parse_format_name(ArgumentParser& args) { return parse_format(args.parse_string("format")); }

Format parse_format_name_or_id(ArgumentParser& args) {
  return args.is_next_int() ? static_cast<Format>(args.parse_int("format"))
                            : parse_format_name(args);
}

IndexId parse_index_name_or_id(ArgumentParser& args) {
  if (args.is_next_int()) return static_cast<IndexId>(args.parse_int("index"));
  const std::string_view name = args.parse_string("index");
  const auto* const found = std::ranges::find(kIndexNames, name);
  if (found == kIndexNames.end()) {
    throw std::invalid_argument(
        std::format("index: got {:?}, expected one of {}", name, kIndexNames));
  }
  return static_cast<IndexId>(found - kIndexNames.begin());
}

// Braced initializers are evaluated from left to right, so they parse the arguments in order.

template <auto parse_cache_format = parse_format_name>
Cache parse_cache(ArgumentParser& args) {
  return {args.parse_tensor("cache.data"), parse_cache_format(args),
          args.parse_optional_tensor("cache.scale"), args.parse_int("latent_dim")};
}

Query parse_query(ArgumentParser& args) {
  return {args.parse_tensor("q"), args.parse_optional_tensor("q (rope)")};
}

/// Parses the class, then three arguments: the tensors, padded with None.
Index parse_index(ArgumentParser& args) {
  const auto skip_padding = [&](const auto& index, int count) -> Index {
    for (int i = 0; i < count; ++i) args.skip_none();
    return index;
  };
  const IndexId id = parse_index_name_or_id(args);
  if (id == IndexId::block_table) {
    return skip_padding(BlockTable{args.parse_tensor("table"), args.parse_tensor("lengths")}, 1);
  }
  if (id == IndexId::ragged) return skip_padding(Ragged{args.parse_tensor("kv_indptr")}, 2);
  if (id == IndexId::top_k || id == IndexId::lenient_top_k) {
    return skip_padding(TopK{args.parse_tensor("slots"), id == IndexId::lenient_top_k}, 2);
  }
  return PageList{args.parse_tensor("indptr"), args.parse_tensor("pages"),
                  args.parse_optional_tensor("last_page_len")};
}

std::optional<Shard> parse_shard(ArgumentParser& args) {
  const int rank = args.parse_int("shard.rank");
  const int ranks = args.parse_int("shard.ranks");
  if (rank == 0 && ranks == 1 && args.skip_none()) return std::nullopt;
  return Shard{rank, ranks, args.parse_tensor("shard.global_lengths")};
}

DecodeOptions parse_options(ArgumentParser& args) {
  return {.softmax_scale = args.parse_float("softmax_scale"),
          .q_indptr = args.parse_optional_tensor("q_indptr"),
          .max_q_len = args.skip_none() ? 0 : args.parse_int("max_q_len"),
          .q_scale = args.parse_optional_tensor("q_scale"),
          .causal = args.parse_bool("causal"),
          .sinks = args.parse_optional_tensor("sinks"),
          .batch_invariant = args.parse_bool("batch_invariant"),
          .shard = parse_shard(args)};
}

Output parse_output(ArgumentParser& args) {
  return {args.parse_tensor("out"), args.parse_optional_tensor("lse")};
}

struct DecodeInputs {
  explicit DecodeInputs(ArgumentParser& args)
      : q(parse_query(args)),
        cache(parse_cache<parse_format_name_or_id>(args)),
        index(parse_index(args)),
        options(parse_options(args)) {}

  Query q;
  Cache cache;
  Index index;
  DecodeOptions options;
};

/// Parses the last argument, the workspace or None, and runs the call.
void run_decode(const DecodeInputs& inputs, const Output& output, ArgumentParser& args) {
  const auto& [q, cache, index, options] = inputs;
  const Stream stream = get_current_stream(cache.data.device);
  if (args.skip_none()) {
    TorchAllocator allocator(cache.data.device);
    decode(q, cache, index, options, output, allocator, stream);
  } else {
    decode(q, cache, index, options, output, args.parse_tensor("workspace"), stream);
  }
}

namespace exported {

std::string_view get_version(ArgumentParser& /*args*/) { return MIXMLA_VERSION; }

/// Returns a JSON array with one object per format, whose keys are the fields of FormatProperties.
std::string get_formats(ArgumentParser& /*args*/) {
  const auto to_json = [](const FormatProperties& format) {
    return std::format(R"({{"name": "{}", "element_dtype": "{}", "storage_dtype": "{}", )"
                       R"("has_per_tensor_scale": {}, "has_block_scale_tensor": {}, )"
                       R"("supported_dims": {}}})",
                       format.name, get_dtype_name(format.element_dtype),
                       get_dtype_name(format.storage_dtype), format.has_per_tensor_scale,
                       format.has_block_scale_tensor, format.supported_dims);
  };
  return std::format("{::}", std::views::transform(mixmla::get_formats(), to_json));
}

int get_format_id(ArgumentParser& args) { return std::to_underlying(parse_format_name(args)); }

/// Returns a JSON array of the index classes' names, in the order of their IDs.
std::string get_indexes(ArgumentParser& /*args*/) { return std::format("{}", kIndexNames); }

void decode(ArgumentParser& args) {
  const DecodeInputs inputs(args);
  run_decode(inputs, parse_output(args), args);
}

/// Also takes FlashMLA's shapes, since each view made in PyTorch costs most of this call's time.
void decode_batched(ArgumentParser& args) {
  DecodeInputs inputs(args);
  Output output = parse_output(args);
  if (inputs.q.values.rank == 4) flatten_batched_tensors(inputs.q, inputs.index, output);
  run_decode(inputs, output, args);
}

std::size_t get_call_workspace_bytes(ArgumentParser& args) {
  const DecodeInputs inputs(args);
  return workspace_bytes(inputs.q, inputs.cache, inputs.index, inputs.options);
}

std::size_t get_device_workspace_bytes(ArgumentParser& args) {
  return workspace_bytes(args.parse_tensor("device").device);
}

std::size_t prepare_workspace(ArgumentParser& args) {
  const Tensor workspace = args.parse_tensor("workspace");
  return mixmla::prepare_workspace(workspace, get_current_stream(workspace.device));
}

void append(ArgumentParser& args) {
  const Cache cache = parse_cache(args);
  const Tensor rows = args.parse_tensor("rows");
  mixmla::append(cache, rows, args.parse_tensor("slots"), get_current_stream(cache.data.device));
}

void gather(ArgumentParser& args) {
  const Cache cache = parse_cache(args);
  const Tensor slots = args.parse_tensor("slots");
  mixmla::gather(cache, slots, args.parse_tensor("rows"), get_current_stream(cache.data.device));
}

void quantize(ArgumentParser& args) {
  const Cache cache = parse_cache(args);
  mixmla::quantize(cache, args.parse_tensor("rows"), get_current_stream(cache.data.device));
}

void merge(ArgumentParser& args) {
  const Parts parts{args.parse_tensor("outs"), args.parse_tensor("lses"),
                    args.parse_optional_tensor("sinks")};
  mixmla::merge(parts, parse_output(args), get_current_stream(parts.outs.device));
}

int get_row_width(ArgumentParser& args) { return mixmla::row_width(parse_cache(args)); }

RowLayout parse_layout(ArgumentParser& args) {
  const Format format = parse_format_name(args);
  const int latent_dim = args.parse_int("latent_dim");
  return row_layout(format, latent_dim, args.parse_int("rope_dim"));
}

int get_row_elements(ArgumentParser& args) { return parse_layout(args).elements; }
int get_row_block_scales(ArgumentParser& args) { return parse_layout(args).block_scales; }

}  // namespace exported

TVMFFIByteArray to_byte_array(std::string_view text) { return {text.data(), text.size()}; }

/// OpenMP's thread count is per thread, and PyTorch applies torch.set_num_threads to a thread only
/// at its first operator. The registered Python function makes it do so now.
void initialize_thread() {
  thread_local bool is_initialized = false;
  if (is_initialized) return;
  const TVMFFIByteArray name = to_byte_array("mixmla.initialize_thread");
  TVMFFIObjectHandle function = nullptr;
  check_ffi_status(TVMFFIFunctionGetGlobal(&name, &function));
  TVMFFIAny thread_count{};
  const int status = TVMFFIFunctionCall(function, nullptr, 0, &thread_count);
  TVMFFIObjectDecRef(function);
  check_ffi_status(status);
  is_initialized = true;
}

void store_result(std::int64_t value, TVMFFIAny& result) {
  result.type_index = kTVMFFIInt;
  result.v_int64 = value;
}

void store_result(std::string_view value, TVMFFIAny& result) {
  const TVMFFIByteArray bytes = to_byte_array(value);
  check_ffi_status(TVMFFIStringFromByteArray(&bytes, &result));
}

/// Omits the C++ backtrace, which is slow to collect.
void set_error(const char* kind, const std::exception& exception) {
  const TVMFFIByteArray kind_bytes = to_byte_array(kind);
  const TVMFFIByteArray message = to_byte_array(exception.what());
  const TVMFFIByteArray backtrace = to_byte_array("");
  TVMFFIObjectHandle error = nullptr;
  if (TVMFFIErrorCreate(&kind_bytes, &message, &backtrace, &error) != 0) return;
  TVMFFIErrorSetRaised(error);
  TVMFFIObjectDecRef(error);
}

template <class Result>
int call_function(Result (*function)(ArgumentParser&), std::span<const TVMFFIAny> values,
                  TVMFFIAny& result) noexcept {
  ArgumentParser args(values);
  try {
    initialize_thread();
    if constexpr (std::is_void_v<Result>) {
      function(args);
    } else {
      store_result(function(args), result);
    }
    return 0;
  } catch (const ErrorAlreadySet&) {
    return -1;
  } catch (const TypeError& error) {
    set_error("TypeError", error);
  } catch (const std::invalid_argument& error) {
    set_error("ValueError", error);
  } catch (const std::exception& error) {
    set_error("RuntimeError", error);
  }
  return -1;
}

}  // namespace

#define MIXMLA_EXPORT(name)                                                                   \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* values,          \
                                                     std::int32_t count, TVMFFIAny* result) { \
    return call_function(exported::name, {values, values + count}, *result);                  \
  }

MIXMLA_EXPORT(get_version)
MIXMLA_EXPORT(get_formats)
MIXMLA_EXPORT(get_format_id)
MIXMLA_EXPORT(get_indexes)
MIXMLA_EXPORT(decode)
MIXMLA_EXPORT(decode_batched)
MIXMLA_EXPORT(get_call_workspace_bytes)
MIXMLA_EXPORT(get_device_workspace_bytes)
MIXMLA_EXPORT(prepare_workspace)
MIXMLA_EXPORT(append)
MIXMLA_EXPORT(gather)
MIXMLA_EXPORT(quantize)
MIXMLA_EXPORT(merge)
MIXMLA_EXPORT(get_row_width)
MIXMLA_EXPORT(get_row_elements)
MIXMLA_EXPORT(get_row_block_scales)

}  // namespace mixmla::python
