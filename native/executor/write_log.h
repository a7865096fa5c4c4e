// Appends writes to a file before they apply. The Store makes the files and reads them back;
// docs/storage.md has the format.
#pragma once

#include <array>
#include <mutex>
#include <optional>
#include <string>

#include "base/stats.h"
#include "request/job.h"

namespace hotrows {

struct WriteLogStats {
  Histogram flush_seconds{kSecondsBounds};
  uint64_t bytes = 0, records = 0, errors = 0;
};

// Safe to call from any thread. Calls wait for the disk, but for `on`, `size`, `lost` and `stats`.
class WriteLog {
 public:
  ~WriteLog();

  // Goes on at the end of the file `name` in `directory`, which is open for reading and writing as
  // `fd`. It must have its header, and all of it must be synced. The caller keeps its descriptors.
  // With `eager`, each append is synced. No write may be under way.
  void open(int directory, std::string name, int fd, bool sync_each_append);
  bool enabled() const { return enabled_; }

  // One record for each job, under its version, and one sync for all. Throws StorageError if none
  // is in the file, and OutcomeUnknown if some may be.
  void append(std::span<Job* const> jobs);
  // Throws StorageError.
  void sync();
  // Writes the synced length into the file's header, so that a reader can tell a log that was cut
  // from one that a crash tore. The header is not synced for it: an older length is still true.
  // Throws StorageError.
  void record_synced_length();
  // Returns the file's name if something else has removed, replaced, cut or extended it. Such a
  // file takes no more appends.
  std::optional<std::string> find_damage();
  // Appends fail with this cause, until it is lifted.
  void reject(std::optional<std::string> cause);

  uint64_t size() const { return size_; }
  // Whether a sync failed after writes were acknowledged. Linux then forgets which pages it has yet
  // to write, so the file takes no more, and only a snapshot can make those writes safe.
  bool sync_failed() const { return sync_failed_; }
  WriteLogStats stats() const;

 private:
  // A copy of some bytes of the file, to compare with what it holds later.
  struct Sample {
    uint64_t offset = 0;
    std::string bytes;
  };

  bool sample_tail(std::span<const std::byte> bytes, uint64_t offset);
  bool is_intact(uint64_t size) const;
  void mark_damaged();
  // These return errno, or 0.
  int flush();
  int truncate_to_size();
  int write_synced_length();
  std::string count_error(const char* doing, int error);

  std::mutex append_mutex_, flush_mutex_;  // In this order. The descriptor changes under both.
  int directory_ = -1, fd_ = -1;
  std::string name_;
  uint64_t inode_ = 0;
  Sample identity_, tail_;
  bool damaged_ = false;
  std::array<uint64_t, 2> recorded_{};  // The header's two synced lengths; 0 for an invalid one.
  Clock::time_point recorded_at_;
  bool sync_each_append_ = true;
  bool has_partial_append_ = false;  // Whether a failed append has left bytes past `size_`.
  std::optional<std::string> rejection_cause_;
  std::atomic<bool> enabled_{false}, sync_failed_{false};
  std::atomic<uint64_t> size_{0}, synced_{0};

  mutable std::mutex stats_mutex_;
  WriteLogStats stats_;
};

}  // namespace hotrows
