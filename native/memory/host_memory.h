// This header declares how host memory is measured and how it is allocated for tables.
#pragma once

#include <string>

#include "memory/memory.h"

namespace hotrows {

// Returns the host's free and total memory, reduced to the container's cgroup limits. Tests pass a
// `root` that holds their own versions of /proc and /sys.
DeviceMemory host_memory(const std::string& root = "/");
// Returns whether `bytes` fit with kHeadroom to spare. This check is needed because Linux
// overcommits: it grants more than it has, and kills the process when the pages are used.
bool host_has_room(size_t bytes);
// Allocates whole pages, or returns null if they would not fit.
Memory allocate_pages(size_t bytes);

// A `PageRegion` is a `VirtualRegion` of ordinary host memory.
class PageRegion : public VirtualRegion {
 public:
  // Returns null if the address range cannot be reserved.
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
