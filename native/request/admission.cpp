#include "request/admission.h"

#include "base/errors.h"
#include "base/format.h"

namespace hotrows {
namespace {

constexpr size_t kMaxUsedToFreeRatio = 3;
constexpr size_t kReserveDivisor = 8;  // The reserve is one eighth of the queue.
constexpr size_t kSmallBytes = size_t{1} << 20;

}  // namespace

AdmissionControl::QueueSlot AdmissionControl::acquire(uint64_t client, size_t bytes) {
  std::lock_guard lock(mutex_);
  const auto reject = [&](const char* why, const Load& load) {
    throw Overloaded(concat(why, ", with ", load.jobs, " requests holding ",
                            format_bytes(load.bytes), " (the limits are ", limit_.jobs, " and ",
                            format_bytes(limit_.bytes),
                            "); try again later, or send fewer at once"));
  };
  if (load_.jobs >= limit_.jobs || load_.bytes + bytes > limit_.bytes) {
    reject("the queue is full", load_);
  }
  if (client != kOnlyClient) {
    const auto entry = by_client_.find(client);
    const Load own = entry == by_client_.end() ? Load{} : entry->second;
    const Load available{limit_.jobs - load_.jobs - 1, limit_.bytes - load_.bytes - bytes};
    const bool in_reserve =
        (own.jobs && available.jobs < limit_.jobs / kReserveDivisor) ||
        ((own.jobs || bytes > kSmallBytes) && available.bytes < limit_.bytes / kReserveDivisor);
    if (in_reserve || own.jobs > kMaxUsedToFreeRatio * available.jobs ||
        own.bytes + bytes > kMaxUsedToFreeRatio * available.bytes) {
      own.jobs ? reject("this client's share of the queue is full", own)
               : reject("the queue is full", load_);
    }
    by_client_[client] = {own.jobs + 1, own.bytes + bytes};
  }
  ++load_.jobs;
  load_.bytes += bytes;
  return QueueSlot(this, SlotReleaser{client, bytes});
}

AdmissionControl::Load AdmissionControl::load() const {
  std::lock_guard lock(mutex_);
  return load_;
}

void AdmissionControl::SlotReleaser::operator()(AdmissionControl* admission) const {
  std::lock_guard lock(admission->mutex_);
  --admission->load_.jobs;
  admission->load_.bytes -= bytes;
  if (client == kOnlyClient) return;
  const auto own = admission->by_client_.find(client);
  own->second.bytes -= bytes;
  if (--own->second.jobs == 0) admission->by_client_.erase(own);
}

}  // namespace hotrows
