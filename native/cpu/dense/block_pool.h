// This header defines the allocator of dense arrays on the CPU.
#pragma once

#include <map>
#include <mutex>

#include "memory/memory.h"

namespace hotrows::dense::cpu {

// A `BlockPool` keeps freed blocks for reuse, because faulting in fresh pages costs more than most
// ops on them.
class BlockPool {
 public:
  // Throws OutOfMemory. The pool must outlive the block.
  Memory take(size_t bytes);

 private:
  void give_back(size_t bytes, Memory block);

  std::mutex mutex_;
  std::multimap<size_t, Memory> idle_;
  size_t idle_bytes_ = 0;
};

}  // namespace hotrows::dense::cpu
