// The ids of recent writes, so that one that is sent again does not apply again.
#pragma once

#include <atomic>
#include <cmath>
#include <deque>
#include <mutex>
#include <vector>

#include "request/write_id.h"

namespace hotrows {

// Keeps the last kMostIds generated ids, for a limited time, and apart from those the last kMostIds
// of the other kinds, for any time. So a trainer's steps never push a caller's own ids out.
class WriteDedup {
 public:
  static constexpr size_t kMaxWriteIds = size_t{1} << 20;

  // `seconds` is how long generated ids are kept.
  explicit WriteDedup(double seconds);

  // Names this ledger, so that a sender can tell when the one that it wrote to has been lost.
  uint64_t epoch() const { return epoch_; }
  // Returns the version that the write applied under, or none if it has not applied. Throws
  // OutcomeUnknown if that cannot be told, and Conflict if the id was another write's. That
  // includes a write that went to a table that `newest` has replaced, for which a retry gets
  // OutcomeUnknown.
  std::optional<uint64_t> find_applied(const WriteId& id, const NewestTable& newest = {});
  // Returns whether a write has applied under this named id, before any shard is sent it. Throws
  // the Conflict that `find_applied` would.
  bool has_named(const WriteId& id, const NewestTable& newest);
  void record(const WriteId& id, uint64_t version);
  uint64_t duplicates() const { return duplicates_; }

  // Ids do not age while no server runs, so no clock has to be trusted across a restart. These are
  // the ages in seconds of the newest generated id, and the newest other id, that were forgotten.
  using ForgottenAges = std::array<std::optional<double>, 2>;
  struct Saved {
    std::vector<std::byte> records;  // docs/storage.md has their layout.
    ForgottenAges forgotten_ages;
  };
  // Returns the ids of writes up to this version.
  Saved save(uint64_t version);
  // Comes before any other call.
  void restore(uint64_t epoch, std::span<const std::byte> records, ForgottenAges forgotten_ages);

 private:
  struct Record {
    uint64_t hash, version;
    uint32_t extra_hash;
    // The low 62 bits of a named write's digest, or else the `structure` and `keys` of its WriteId.
    uint32_t digest_low, digest_high : 30;
    uint32_t kind : 2;
    uint32_t tick;  // A saved record has its age here.

    static Record of(const WriteId& id, WriteIdKind kind);
    bool has_digest_of(const WriteId& id) const;
    void require_duplicate(const WriteId& id, const NewestTable& newest) const;
  };
  static_assert(sizeof(Record) == 32);

  // Records are numbered from 1, and are chained by bucket. A map would take three times the
  // memory.
  struct History {
    std::deque<Record> records;
    std::deque<uint32_t>
        chain_links;  // How many records back the previous one of its bucket is, or 0.
    std::vector<uint64_t> buckets = std::vector<uint64_t>(kMaxWriteIds / 4);  // By bucket.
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
  std::array<History, 2> histories_;  // In the order of ForgottenAges.
};

}  // namespace hotrows
