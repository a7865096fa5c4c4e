// This file puts all writes in one order, which is that of their versions and of the log.
#pragma once

#include "executor/write_log.h"

namespace hotrows {

// `Versions` numbers the writes and appends them to the log. Batches on different tables may then
// apply in any order. A read still sees one version, because a batch pauses the reads of its tables
// as soon as a later version is visible.
class Versions {
 public:
  explicit Versions(WriteLog& log) : log_(log) {}

  // Returns the highest version that has applied.
  uint64_t visible() const { return visible_; }
  void publish(uint64_t version);

  // Returns whether `commit` waits for the disk.
  bool logged() const { return log_.enabled(); }
  // Gives each write its version and logs it, after which it must apply. A write that has been
  // withdrawn or is past its deadline gets a Timeout instead. `first_version` is set before any
  // later batch can commit. Throws the errors of `WriteLog::append`.
  void commit(std::span<Job* const> jobs, std::atomic<uint64_t>& first_version);

 private:
  WriteLog& log_;
  std::atomic<uint64_t> visible_{0};
  std::mutex commit_mutex_;
  uint64_t committed_ = 0;
};

}  // namespace hotrows
