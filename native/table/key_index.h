// This header defines the owner of a keyed table's hash index.
#pragma once

#include "device/backend.h"

namespace hotrows {

// A `KeyIndex` owns the memory behind an `IndexView`. It grows in the same three phases as a
// `GrowableArray`.
class KeyIndex {
 public:
  explicit KeyIndex(Backend& backend);

  // Returns the size of an index with room for this many keys.
  static size_t bytes_for(uint64_t keys);

  const IndexView& view() const { return current_.view; }
  uint64_t room() const { return current_.room; }  // The number of keys that fit.
  size_t bytes() const { return current_.bytes; }

  // Builds a larger index beside the current one, if that is too small for `keys`. It returns false
  // if there is no memory.
  bool stage(uint64_t keys, const Checkpoint& checkpoint);
  void commit();
  void clean_up() { other_ = {}; }

 private:
  // A `Storage` is one allocation of an index, with its layout.
  struct Storage {
    Memory block;
    IndexView view;
    uint64_t room = 0;
    size_t bytes = 0;
  };
  static Storage lay_out(uint64_t keys, BumpAllocator block);

  Backend& backend_;
  const uint64_t salt_;
  Storage current_, other_;
};

}  // namespace hotrows
