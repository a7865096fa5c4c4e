// This file deduplicates writes, so that a write that is sent twice applies only once.
#pragma once

#include <atomic>
#include <cmath>
#include <deque>
#include <mutex>
#include <vector>

#include "request/write_id.h"

namespace hotrows {

// `WriteDedup` remembers the ids of recent writes and the versions at which they applied. It keeps
// the last kMaxWriteIds generated ids for a limited time, and separately the last kMaxWriteIds ids
// of all other kinds with no time limit. A trainer's many generated ids therefore never evict the
// ids that callers chose.
class WriteDedup {
 public:
  static constexpr size_t kMaxWriteIds = size_t{1} << 20;

  // `seconds` is how long generated ids are kept.
  explicit WriteDedup(double seconds);

  // Returns a random number that identifies this history of ids. A sender uses it to detect that
  // the history that it wrote to has been lost.
  uint64_t epoch() const { return epoch_; }
  // Returns the version at which the write applied, or nothing if it has not applied. Throws
  // OutcomeUnknown if that cannot be determined, and Conflict if a different write used the id. It
  // also throws if the write applied before the table `newest` was created: OutcomeUnknown for a
  // retry, and otherwise Conflict.
  std::optional<uint64_t> find_applied(const WriteId& id, const NewestTable& newest = {});
  // Returns whether a write has applied under this named id. It is called with the whole write,
  // before the client splits it among shards. Throws the same Conflict as `find_applied`.
  bool has_named(const WriteId& id, const NewestTable& newest);
  void record(const WriteId& id, uint64_t version);
  uint64_t duplicates() const { return duplicates_; }

  // These are the ages in seconds of the newest forgotten generated id and of the newest forgotten
  // id of any other kind. Ids do not age while no server runs, so no clock has to be trusted across
  // a restart.
  using ForgottenAges = std::array<std::optional<double>, 2>;
  // `Saved` is the state that a snapshot stores.
  struct Saved {
    std::vector<std::byte> records;  // docs/storage.md describes their layout.
    ForgottenAges forgotten_ages;
  };
  // Returns the records of the writes up to `version`.
  Saved save(uint64_t version);
  // Restores saved state. It must be called before any other method.
  void restore(uint64_t epoch, std::span<const std::byte> records, ForgottenAges forgotten_ages);

 private:
  // A `Record` describes one applied write, in the layout that is saved to disk.
  struct Record {
    uint64_t hash, version;
    uint32_t extra_hash;
    // These hold the low 62 bits of a named write's digest. For other kinds, `digest_low` holds the
    // `structure` and `keys` of the WriteId.
    uint32_t digest_low, digest_high : 30;
    uint32_t kind : 2;
    uint32_t tick;  // This is when the write applied. A saved record holds its age instead.

    static Record of(const WriteId& id, WriteIdKind kind);
    bool has_digest_of(const WriteId& id) const;
    void require_duplicate(const WriteId& id, const NewestTable& newest) const;
  };
  static_assert(sizeof(Record) == 32);

  // A `History` is a queue of records with a chained hash index. Records are numbered from 1 in
  // order of arrival. A standard map would take three times the memory.
  struct History {
    std::deque<Record> records;
    // For each record, this is the distance back to the previous record in its bucket, or 0.
    std::deque<uint32_t> chain_links;
    // Each bucket holds the number of its newest record.
    std::vector<uint64_t> buckets = std::vector<uint64_t>(kMaxWriteIds / 4);
    uint64_t first_number = 1;
    double forgotten_until = -INFINITY;

    const Record* find(const WriteId& id) const;
    void add(const Record& record);
    void forget_oldest();
  };

  History& history_of(WriteIdKind kind) { return histories_[kind != WriteIdKind::kGenerated]; }
  void check_retry(const WriteId& id);
  void forget_expired();
  std::optional<double> save(const History& history, uint64_t version, std::vector<std::byte>& to);
  double seconds_at(Clock::time_point time) const { return to_seconds(time - opened_); }
  uint32_t tick_now() const;

  const double seconds_, transit_;
  std::atomic<uint64_t> epoch_;
  Clock::time_point opened_ = Clock::now();
  std::atomic<uint64_t> duplicates_{0};

  std::mutex mutex_;
  std::array<History, 2> histories_;  // These hold the generated ids, and all other ids.
};

}  // namespace hotrows
