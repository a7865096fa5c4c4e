#include "executor/write_dedup.h"

#include <thread>

#include "base/errors.h"
#include "base/format.h"
#include "base/random.h"

namespace hotrows {
namespace {

constexpr double kTickSeconds = 0.125;  // A 32-bit count of ticks lasts 17 years.
// A retry's age is measured when it is sent, so ids are kept this much longer to cover its time in
// transit.
constexpr double kMaxTransitSeconds = 10;
// This is twice the longest retention that a server can be configured with.
constexpr std::chrono::hours kMaxAge{48};

[[noreturn]] void reject_forgotten_id(const std::string& problem, const char* advice) {
  throw OutcomeUnknown(problem, {.reason = "WRITE_FORGOTTEN", .advice = advice});
}

}  // namespace

WriteDedup::Record WriteDedup::Record::of(const WriteId& id, WriteIdKind kind) {
  const uint64_t digest =
      kind == WriteIdKind::kNamed ? id.contents : uint32_t{id.keys} << 16 | id.structure;
  Record record{id.hash, 0, id.extra_hash, static_cast<uint32_t>(digest), 0, 0, 0};
  record.digest_high = digest >> 32 & 0x3fffffff;
  record.kind = static_cast<uint32_t>(kind) & 3;
  return record;
}

bool WriteDedup::Record::has_digest_of(const WriteId& id) const {
  const Record other = of(id, WriteIdKind(kind));
  if (WriteIdKind(kind) == WriteIdKind::kNamed) {
    return digest_low == other.digest_low && digest_high == other.digest_high;
  }
  const uint16_t structure = digest_low, keys = digest_low >> 16;
  return structure == id.structure && (!keys || !id.keys || keys == id.keys);
}

// Throws unless the write `id` is a duplicate of this record's write, on the same tables.
void WriteDedup::Record::require_duplicate(const WriteId& id, const NewestTable& newest) const {
  if (WriteIdKind(kind) == WriteIdKind::kUncertain) {
    reject_forgotten_id(
        "this write_id was used before a reshard, which could not confirm that write, so nothing "
        "tells whether it is this one, or applied whole",
        "it was not applied again");
  }
  if (!has_digest_of(id)) {
    throw Conflict(concat("this write_id belongs to an earlier write, at version ", version,
                          ", with other ops or values, so this one did not apply"),
                   {.reason = "WRITE_ID_REUSED",
                    .advice = "give each write an id of its own",
                    .version = version});
  }
  if (version > newest.created_at) return;
  const auto problem = concat(
      "the write with this write_id applied at version ", version, ", but table '", newest.name,
      "' has since been replaced or made again, and the write was not applied again");
  // The advice is conditional because a rollback or a load may have restored the earlier write's
  // effect. Sending the write under a new id would then apply it twice.
  const ErrorFields fields{
      .reason = "WRITE_ID_REUSED",
      .advice = "send that table's ops under a new id only if today's table lacks them",
      .table = std::string(newest.name),
      .op = newest.op,
      .version = version};
  // Conflict promises that the call changed nothing, but the earlier write may be this retry's own
  // first attempt.
  if (id.retry) throw OutcomeUnknown(problem, fields);
  throw Conflict(problem, fields);
}

const WriteDedup::Record* WriteDedup::History::find(const WriteId& id) const {
  for (uint64_t number = buckets[id.hash % buckets.size()]; number >= first_number;) {
    const Record& record = records[number - first_number];
    if (record.hash == id.hash && record.extra_hash == id.extra_hash) return &record;
    const uint32_t back = chain_links[number - first_number];
    number = back ? number - back : 0;
  }
  return nullptr;
}

void WriteDedup::History::add(const Record& record) {
  if (records.size() == kMaxWriteIds) forget_oldest();
  const uint64_t number = first_number + records.size();
  uint64_t& previous = buckets[record.hash % buckets.size()];
  chain_links.push_back(previous >= first_number ? number - previous : 0);
  records.push_back(record);
  previous = number;
}

void WriteDedup::History::forget_oldest() {
  // Writes to different tables may apply out of order, but `check_retry` relies on the oldest
  // record having a higher version than every forgotten one.
  const uint64_t version = records.front().version;
  do {
    forgotten_until = records.front().tick * kTickSeconds;
    records.pop_front();
    chain_links.pop_front();
    ++first_number;
  } while (!records.empty() && records.front().version < version);
}

// The epoch is odd, because 0 means that a retry has no epoch.
WriteDedup::WriteDedup(double seconds)
    : seconds_(seconds),
      transit_(std::min(seconds, kMaxTransitSeconds)),
      epoch_(random_salt() | 1) {}

uint32_t WriteDedup::tick_now() const {
  return static_cast<uint32_t>(seconds_at(Clock::now()) / kTickSeconds) + 1;
}

void WriteDedup::forget_expired() {
  const double oldest = seconds_at(Clock::now()) - seconds_ - transit_;
  History& generated = history_of(WriteIdKind::kGenerated);
  while (!generated.records.empty() && generated.records.front().tick * kTickSeconds < oldest) {
    generated.forget_oldest();
  }
}

std::optional<uint64_t> WriteDedup::find_applied(const WriteId& id, const NewestTable& newest) {
  std::lock_guard lock(mutex_);
  forget_expired();
  const Record* earlier = history_of(id.kind).find(id);
  // Disk format 1 did not mark generated ids, so this id may be among those restored from it.
  if (!earlier && id.kind == WriteIdKind::kGenerated) {
    earlier = history_of(WriteIdKind::kFormat1).find(id);
  }
  if (!earlier) {
    if (id.retry) check_retry(id);
    return std::nullopt;
  }
  earlier->require_duplicate(id, newest);
  ++duplicates_;
  return earlier->version;
}

bool WriteDedup::has_named(const WriteId& id, const NewestTable& newest) {
  std::lock_guard lock(mutex_);
  const Record* earlier = history_of(id.kind).find(id);
  // Records of the other kinds are compared with this shard's part of the write, and the write has
  // not been split yet.
  if (!earlier || WriteIdKind(earlier->kind) != WriteIdKind::kNamed) return false;
  earlier->require_duplicate(id, newest);
  return true;
}

// Handles a retry whose id has no record. Throws OutcomeUnknown unless the record would still be
// here had the write applied.
void WriteDedup::check_retry(const WriteId& id) {
  const Retry& retry = *id.retry;
  if (retry.epoch != epoch_) {
    reject_forgotten_id(
        "the write was first sent to a server that has since restarted without its data, or to "
        "another one, so nothing tells whether it applied there",
        "it was not applied again, and needs a new write_id if you want it here");
  }
  const History& history = history_of(id.kind);
  const bool expires = id.kind == WriteIdKind::kGenerated;
  // A retry's age includes time when no server was running, but the ages of ids do not, so the
  // write can seem older than it is. The version that the sender had seen is a second test without
  // that error.
  const double first_sent = seconds_at(id.arrived) - retry.age - transit_;
  const bool sent_after_forgotten =
      first_sent > history.forgotten_until ||
      (retry.version && !history.records.empty() && history.records[0].version <= retry.version);
  if (sent_after_forgotten && !(expires && retry.age > seconds_)) return;
  reject_forgotten_id(concat("the write was first sent ", retry.age,
                             " seconds ago, and such ids are remembered for ",
                             expires ? concat(seconds_, " seconds or ") : "", kMaxWriteIds,
                             " writes, so nothing tells whether it applied"),
                      "it was not applied again");
}

void WriteDedup::record(const WriteId& id, uint64_t version) {
  Record record = Record::of(id, id.kind);
  record.version = version;
  std::lock_guard lock(mutex_);
  record.tick = tick_now();
  history_of(id.kind).add(record);
}

WriteDedup::Saved WriteDedup::save(uint64_t version) {
  Saved saved;
  saved.records.reserve(histories_.size() * kMaxWriteIds * sizeof(Record));
  for (size_t i = 0; i < histories_.size(); ++i) {
    saved.forgotten_ages[i] = save(histories_[i], version, saved.records);
  }
  return saved;
}

std::optional<double> WriteDedup::save(const History& history, uint64_t version,
                                       std::vector<std::byte>& to) {
  // The lock is released often, because the Executor waits for it and that delays reads.
  constexpr size_t kRecordsPerLock = 1024;
  const uint32_t now = tick_now();
  for (uint64_t number = 0;; std::this_thread::yield()) {
    std::lock_guard lock(mutex_);
    forget_expired();
    number = std::max(number, history.first_number);
    for (size_t i = 0; i < kRecordsPerLock; ++i, ++number) {
      const size_t at = number - history.first_number;
      if (at == history.records.size() || history.records[at].version > version) {
        if (!std::isfinite(history.forgotten_until)) return std::nullopt;
        return now * kTickSeconds - history.forgotten_until;
      }
      Record record = history.records[at];
      record.tick = now - record.tick;
      const auto bytes = std::as_bytes(std::span(&record, 1));
      to.insert(to.end(), bytes.begin(), bytes.end());
    }
  }
}

void WriteDedup::restore(uint64_t epoch, std::span<const std::byte> records,
                         ForgottenAges forgotten_ages) {
  std::lock_guard lock(mutex_);
  epoch_ = epoch;
  // The clock's origin moves back so that restored ids get positive ticks. An id older than kMaxAge
  // is treated as that old, which only keeps it longer.
  opened_ -= kMaxAge;
  const uint32_t now = tick_now();
  for (size_t i = 0; i < histories_.size(); ++i) {
    if (forgotten_ages[i]) histories_[i].forgotten_until = now * kTickSeconds - *forgotten_ages[i];
  }
  for (size_t at = 0; at + sizeof(Record) <= records.size(); at += sizeof(Record)) {
    Record record;
    memcpy(&record, &records[at], sizeof record);
    record.tick = now - std::min(now, record.tick);
    history_of(WriteIdKind(record.kind)).add(record);
  }
}

}  // namespace hotrows
