// Host memory for tables.
#pragma once

#include <string>

#include "memory/memory.h"

namespace hotrows {

// The smaller of the machine's room and the container's. Tests give a `root` that has files of
// their own in place of /proc and /sys.
DeviceMemory host_memory(const std::string& root = "/");
// Linux would grant more than it has, and kill the process on first use.
bool host_has_room(size_t bytes);
// Null if it would not fit.
Memory allocate_pages(size_t bytes);

class PageRegion : public VirtualRegion {
 public:
  // Null if there are no addresses to spare.
  static std::unique_ptr<PageRegion> reserve();
  ~PageRegion() override;

  bool has_room(size_t bytes) const override { return host_has_room(bytes); }
  bool map(size_t at, size_t bytes) override;
  void unmap(size_t at, size_t bytes) override;

 private:
  PageRegion(std::byte* mapping, size_t limit);

  std::byte* const mapping_;
};

}  // namespace hotrows
