// This header defines the array that holds a table's rows or its optimizer state.
#pragma once

#include "device/backend.h"

namespace hotrows {

// A `GrowableArray` is an array that can grow while reads use it. A small one grows by copying. A
// large one grows in place, so it never needs room for a second copy. Growth has three phases:
// `stage` and `clean_up` are slow but run beside reads, and `commit` is quick but needs exclusive
// access.
class GrowableArray {
 public:
  GrowableArray(Backend& backend, Placement placement, bool grows)
      : backend_(backend), placement_(placement), grows_(grows) {}

  static constexpr size_t kSmallBytes = size_t{16} << 20;

  std::byte* data() const { return current_.data(); }
  size_t bytes() const { return bytes_; }

  // Allocates room for `bytes` in total, preserving the first `kept` bytes. It returns the address
  // that the array will have after `commit`, or null if there is no memory.
  std::byte* stage(size_t bytes, size_t kept, const Checkpoint& checkpoint);
  // Switches to the staged memory. Nothing else may be using the array.
  void commit();
  // Frees the old memory after a commit, or the staged memory if there was no commit.
  void clean_up();

 private:
  // A `Storage` is either a fixed block or memory that grows in place.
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
