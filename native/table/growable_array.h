// A table's array, which can grow while reads use it.
#pragma once

#include "device/backend.h"

namespace hotrows {

// A small one grows by moving. A large one grows in place, so it never needs room for a second
// copy. Growth is in three parts, since only the middle one may be quick and must be alone.
class GrowableArray {
 public:
  GrowableArray(Backend& backend, Placement placement, bool grows)
      : backend_(backend), placement_(placement), grows_(grows) {}

  static constexpr size_t kSmallBytes = size_t{16} << 20;

  std::byte* data() const { return current_.data(); }
  size_t bytes() const { return bytes_; }

  // Makes room for `bytes` in all, and returns where they will be, or null if there is none. The
  // first `kept` keep their values.
  std::byte* stage(size_t bytes, size_t kept);
  // Switches to what was staged. Nothing else may be using the slab.
  void commit();
  // Frees what a commit left behind, or what was staged and not committed.
  void clean_up();

 private:
  struct Storage {
    Memory block;
    std::unique_ptr<GrowingMemory> growing;

    std::byte* data() const { return growing ? growing->data() : block.get(); }
  };

  Backend& backend_;
  const Placement placement_;
  const bool grows_;
  Storage current_, other_;
  size_t bytes_ = 0, staged_bytes_ = 0;
};

}  // namespace hotrows
