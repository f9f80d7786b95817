// The function table through which the API calls a back end.
#pragma once

#include <cstddef>
#include <memory_resource>
#include <string_view>

#include "core/cache_ops.hpp"
#include "core/decode.hpp"
#include "core/device_stream.hpp"
#include "core/merge.hpp"
#include "mixmla/types.hpp"

namespace mixmla::api {

/// The functions take validated parameters; `decode` takes at least one query token. They are null
/// for a back end that the build omits.
struct Backend {
  std::string_view device_name;
  std::string_view compiler{};  ///< required on PATH to build this back end
  bool is_host = false;         ///< the API can read the values of index tensors
  int workspace_alignment = 1;
  std::size_t counter_bytes = 0;  ///< the prefix of a workspace that persists between calls

  std::size_t (*get_workspace_bytes)(const core::DecodeParams&, int device) = nullptr;
  void (*prepare_workspace)(void* workspace, core::DeviceStream) = nullptr;
  void (*decode)(const core::DecodeParams&, void* workspace, core::DeviceStream) = nullptr;
  void (*decode_with_default_workspace)(const core::DecodeParams&, std::pmr::memory_resource&,
                                        core::DeviceStream) = nullptr;
  void (*append)(const core::CacheOpParams&, core::DeviceStream) = nullptr;
  void (*gather)(const core::CacheOpParams&, core::DeviceStream) = nullptr;
  void (*quantize)(const core::CacheOpParams&, core::DeviceStream) = nullptr;
  void (*merge)(const core::MergeParams&, core::DeviceStream) = nullptr;
};

/// Throws for `argument` if the build has no back end for `device`.
const Backend& get_backend(const char* argument, Device device);

}  // namespace mixmla::api
