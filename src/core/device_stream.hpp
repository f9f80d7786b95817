// The device and stream that a back end runs a call on.
#pragma once

namespace mixmla::core {

struct DeviceStream {
  int device;    ///< the device index
  void* handle;  ///< the GPU runtime's stream; unused on the CPU
};

}  // namespace mixmla::core
