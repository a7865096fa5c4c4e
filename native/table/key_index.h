// The memory of a keyed table's index, which grows as a GrowableArray does.
#pragma once

#include "device/backend.h"

namespace hotrows {

class KeyIndex {
 public:
  explicit KeyIndex(Backend& backend);

  // Of an index with room for this many keys.
  static size_t bytes_for(uint64_t keys);

  const IndexView& view() const { return current_.view; }
  uint64_t room() const { return current_.room; }  // In keys.
  size_t bytes() const { return current_.bytes; }

  // Builds a larger index beside this one, if need be. False if there is no memory for it.
  bool stage(uint64_t keys);
  void commit();
  void clean_up() { other_ = {}; }

 private:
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
