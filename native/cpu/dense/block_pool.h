// Host memory for arrays.
#pragma once

#include <map>
#include <mutex>

#include "memory/memory.h"

namespace hotrows::dense::cpu {

// Fresh pages cost more than most ops on them, so freed blocks are kept and used again.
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
