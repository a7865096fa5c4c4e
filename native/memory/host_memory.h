// This header declares how host memory is measured and how it is allocated for tables.
#pragma once

#include <unistd.h>

#include <optional>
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

// Host memory is mapped and pinned in chunks of this size, because NVIDIA's driver blocks other
// threads' calls while it pins. A region starts at a multiple of it.
inline constexpr size_t kHostChunk = size_t{8} << 20;

// A `PageRegion` is a `VirtualRegion` of ordinary host memory. A forked child does not inherit it,
// because Linux would otherwise copy all its pinned pages during the fork.
class PageRegion : public VirtualRegion {
 public:
  // Reserves addresses for `bytes` that will all be mapped, or else for all of the host's memory.
  // Returns null if that is not possible.
  static std::unique_ptr<PageRegion> reserve(std::optional<size_t> bytes);
  ~PageRegion() override;

  bool has_room(size_t bytes) const override { return host_has_room(bytes); }
  bool map(size_t at, size_t bytes) override;
  void unmap(size_t at, size_t bytes) override;

 private:
  PageRegion(std::byte* mapping, size_t limit, bool grows);

  // In a forked child, something else may be mapped at the region's addresses.
  bool inherited() const { return getpid() != owner_; }

  std::byte* const mapping_;
  const bool grows_;
  const pid_t owner_ = getpid();
};

}  // namespace hotrows
