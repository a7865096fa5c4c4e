#include "engine/device_probe.h"

#include "base/errors.h"

namespace hotrows {

void DeviceProbe::run() {
  std::lock_guard lock(mutex_);
  if (!cell_ && !(cell_ = backend_.allocate_staging(128))) throw std::bad_alloc();
  float* value = reinterpret_cast<float*>(cell_.get());
  *value = -1;
  backend_.fill(value, 1, ++runs_);
  if (*value != runs_) throw DeviceError("a kernel ended without writing its result");
}

}  // namespace hotrows
