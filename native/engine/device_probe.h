// Tells whether a device still works, by using it.
#pragma once

#include <mutex>

#include "device/backend.h"

namespace hotrows {

class DeviceProbe {
 public:
  explicit DeviceProbe(Backend& backend) : backend_(backend) {}
  // Has a kernel write a new value, and reads it back. Throws DeviceError.
  void run();

 private:
  Backend& backend_;
  std::mutex mutex_;
  Memory cell_;  // Pinned, so that a full device still has room for it.
  uint16_t runs_ = 0;
};

}  // namespace hotrows
