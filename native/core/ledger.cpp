#include "core/ledger.h"

#include <random>

#include "core/errors.h"
#include "core/random.h"
#include "core/text.h"
#include "core/xxh3.h"

namespace hotrows {
namespace {

constexpr size_t kLongestId = 128;
constexpr size_t kBuckets = Ledger::kMostIds / 4;
constexpr double kTick = 0.125;  // Seconds. 32 bits of them last 17 years.
// A retry's age is as of its sending, so ids outlive their time by what its journey may take.
constexpr double kLongestTransit = 10;

uint64_t random_epoch() {
  std::random_device device;
  return (uint64_t{device()} << 32 | device()) | 1;
}

// However they are encoded.
size_t count_of(const std::optional<Tensor>& tensor) {
  if (!tensor) return 0;
  return tensor->data.size() / size_of(tensor->dtype) + tensor->ints.size() +
         tensor->floats.size() + tensor->strings.size();
}

}  // namespace

std::optional<WriteId> WriteId::of(const Request& request) {
  const std::string& id = request.write_id;
  if (id.size() > kLongestId) {
    throw InvalidRequest(
        text("write_id ", quote(id), " is over the limit of ", kLongestId, " bytes"));
  }
  if (request.retry && id.empty()) throw InvalidRequest("a retry needs the write's write_id");
  if (request.retry && !(request.retry->age >= 0)) {
    throw InvalidRequest(
        text("a retry's age must be at least 0 seconds, not ", request.retry->age));
  }
  if (id.empty()) return std::nullopt;
  uint64_t outline = 0;
  for (const OpRequest& op : request.ops) {
    const uint64_t table = xxh3(std::string_view(op.table).substr(0, kLongestHashed));
    outline = mix(mix(outline + table + static_cast<int>(op.kind)) + count_of(op.ids));
  }
  return WriteId{xxh3(id), static_cast<uint32_t>(xxh3(id + '+')), static_cast<uint32_t>(outline),
                 request.retry, std::chrono::steady_clock::now()};
}

Ledger::Ledger(double seconds)
    : seconds_(seconds),
      transit_(std::min(seconds, kLongestTransit)),
      epoch_(random_epoch()),
      newest_(kBuckets) {}

double Ledger::seconds_at(WriteId::Time time) const {
  return std::chrono::duration<double>(time - opened_).count();
}

void Ledger::forget_old(size_t keep) {
  const double oldest = seconds_at(std::chrono::steady_clock::now()) - seconds_ - transit_;
  while (!records_.empty() && (records_.size() > keep || records_.front().tick * kTick < oldest)) {
    forgotten_until_ = records_.front().tick * kTick;
    records_.pop_front();
    ++first_;
  }
}

std::optional<uint64_t> Ledger::recall(const WriteId& id) {
  std::lock_guard lock(mutex_);
  forget_old(kMostIds);
  for (uint64_t number = newest_[id.digest % kBuckets]; number >= first_;) {
    const Record& record = records_[number - first_];
    if (record.digest == id.digest && record.more_digest == id.more_digest) {
      if (record.outline != id.outline) {
        throw Conflict(
            "this write_id belongs to an earlier write, with other ops, so this one did not apply; "
            "give each write an id of its own");
      }
      ++repeats_;
      return record.version;
    }
    number = record.older ? number - record.older : 0;
  }
  if (!id.retry) return std::nullopt;
  if (id.retry->epoch != epoch_) {
    throw OutcomeUnknown(
        "the write was first sent to a server that has since restarted, or to another one, so "
        "nothing tells whether it applied there; it was not applied again");
  }
  const double first_sent = seconds_at(id.arrived) - id.retry->age - transit_;
  if (id.retry->age > seconds_ || first_sent <= forgotten_until_) {
    throw OutcomeUnknown(text("the write was first sent ", id.retry->age,
                              " seconds ago, and ids are remembered for ", seconds_, " seconds or ",
                              kMostIds,
                              " writes, so nothing tells whether it applied; it was not "
                              "applied again"));
  }
  return std::nullopt;
}

void Ledger::record(const WriteId& id, uint64_t version) {
  std::lock_guard lock(mutex_);
  forget_old(kMostIds - 1);
  const uint64_t number = first_ + records_.size();
  uint64_t& newest = newest_[id.digest % kBuckets];
  const double now = seconds_at(std::chrono::steady_clock::now());
  records_.push_back({id.digest, version, id.more_digest, id.outline,
                      static_cast<uint32_t>(newest >= first_ ? number - newest : 0),
                      static_cast<uint32_t>(now / kTick) + 1});
  newest = number;
}

}  // namespace hotrows
