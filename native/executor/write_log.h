// This file implements the write-ahead log. The Store creates the log files and reads them back,
// and docs/storage.md describes their format.
#pragma once

#include <array>
#include <mutex>
#include <optional>
#include <string>

#include "base/stats.h"
#include "request/job.h"

namespace hotrows {

// `WriteLogStats` holds the log's metrics.
struct WriteLogStats {
  Histogram flush_seconds{kSecondsBounds};
  uint64_t bytes = 0, records = 0, errors = 0;
};

// A `WriteLog` appends writes to a file before they apply. It is safe to call from any thread.
// Calls may wait for the disk, except for `enabled`, `size`, `sync_failed` and `stats`.
class WriteLog {
 public:
  ~WriteLog();

  // Starts appending to the file `name` in `directory`, which the caller has open for reading and
  // writing as `fd`. The file must have its header and be fully synced, and no write may be in
  // progress. The caller keeps ownership of both descriptors.
  void open(int directory, std::string name, int fd, bool sync_each_append);
  bool enabled() const { return enabled_; }

  // Appends one record for each job, with at most one sync for all of them. On failure it throws
  // StorageError if none of the records is in the file, and OutcomeUnknown if some may be.
  void append(std::span<Job* const> jobs);
  // Flushes all appended records to disk. Throws StorageError.
  void sync();
  // Writes the synced length into the file's header, so that a reader can tell a truncated log from
  // one whose end was torn by a crash. The header itself is not synced, because an older length is
  // still a valid lower bound. Throws StorageError.
  void record_synced_length();
  // Returns the file's name if something else has removed, replaced, truncated or extended it.
  // Appends to such a file fail.
  std::optional<std::string> find_damage();
  // Makes appends fail with `cause`. An empty optional allows them again.
  void reject(std::optional<std::string> cause);

  uint64_t size() const { return size_; }
  // Returns whether a sync failed after writes were acknowledged. Linux then forgets which pages
  // are unwritten, so further appends fail, and only a snapshot can make those writes durable.
  bool sync_failed() const { return sync_failed_; }
  WriteLogStats stats() const;

 private:
  // A `Sample` is a copy of some bytes of the file, used to detect later changes to them.
  struct Sample {
    uint64_t offset = 0;
    std::string bytes;
  };

  bool sample_tail(std::span<const std::byte> bytes, uint64_t offset);
  bool is_intact(uint64_t size) const;
  void mark_damaged();
  // These three return errno, or 0 on success.
  int flush();
  int truncate_to_size();
  int write_synced_length();
  // Counts an I/O error in the metrics, and returns its message.
  std::string count_error(const char* doing, int error);

  // Lock these in this order. `fd_` changes only while both are held.
  std::mutex append_mutex_, flush_mutex_;
  int directory_ = -1, fd_ = -1;
  std::string name_;
  uint64_t inode_ = 0;
  Sample identity_, tail_;
  bool damaged_ = false;
  // These are the two synced lengths in the file's header, with 0 for one that is invalid.
  std::array<uint64_t, 2> recorded_{};
  Clock::time_point recorded_at_;
  bool sync_each_append_ = true;
  bool has_partial_append_ = false;  // This is set if a failed append has left bytes past `size_`.
  std::optional<std::string> rejection_cause_;
  std::atomic<bool> enabled_{false}, sync_failed_{false};
  std::atomic<uint64_t> size_{0}, synced_{0};

  mutable std::mutex stats_mutex_;
  WriteLogStats stats_;
};

}  // namespace hotrows
