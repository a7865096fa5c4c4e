#include "lanes/transfer.h"

#include <sys/eventfd.h>

namespace hotrows::lanes {
namespace {

// The limit on a message counts only its arrays. This matches the SDK's FRAMING_BYTES.
constexpr size_t kFramingBytes = size_t{2} << 20;
constexpr size_t kSlowToPin = size_t{1} << 20;

}  // namespace

Transfer::Transfer(Scheduler& scheduler, const AddressedHeader& header, const Rights& rights)
    : scheduler_(scheduler),
      header_(header),
      rights_(rights),
      deadline_(deadline_after(header.timeout)),
      trace_(std::make_shared<RequestTrace>(scheduler.slow_requests(),
                                            rights.is_worker ? "worker" : "lane", header.address,
                                            header.method, header.size)),
      parts_missing_(header.parts),
      parts_unsent_(header.parts) {
  trace_->incomplete = true;
  Engine& engine = scheduler.engine();
  if (header.method == Method::kWrite && rights.write_denial) {
    rejection_ = *rights.write_denial;
  } else if (!rights.is_worker) {  // A worker limits the bytes that it has in flight.
    rejection_ =
        failure_of([&] { queue_slot_ = engine.admission().acquire(header.client, header.size); });
  }
  if (rejection_) return;
  body_ = engine.staging().take_idle(header.size);
  slow_to_allocate_ = !body_ && header.size > kSlowToPin;
}

bool Transfer::join(const RequestHeader& header, const Rights& rights, int event_fd) {
  const auto identity = [](const RequestHeader& of, const Rights& sender) {
    return std::tuple(of.size, of.method, of.parts, of.client, !sender.write_denial);
  };
  std::lock_guard lock(mutex_);
  if (identity(header, rights) != identity(header_, rights_) || joined_[header.part])
    throw Malformed("it sent a part that does not fit the rest of its request");
  joined_.set(header.part);
  if (header.parts > 1) event_fds_.push_back(event_fd);
  return joined_.count() == header.parts;
}

bool Transfer::lacks_lanes() const {
  std::lock_guard lock(mutex_);
  return joined_.count() < header_.parts;
}

void Transfer::allocate() {
  std::lock_guard lock(allocation_mutex_);
  if (body_ || rejection_) return;
  rejection_ = failure_of([&] { body_ = scheduler_.engine().staging().take(header_.size); });
}

bool Transfer::complete_part() {
  if (--parts_missing_) return false;
  State expected = State::kReceiving;
  if (!state_.compare_exchange_strong(expected, State::kRunning)) return false;
  trace_->incomplete = false;
  trace_->received = Clock::now();
  const protobuf::Bytes bytes(body_.get(), body_ ? header_.size : 0);
  exchange_.emplace(scheduler_,
                    Message{header_.method, bytes, body_, header_.client, deadline_,
                            /*staged=*/true, std::move(queue_slot_)},
                    trace_);
  if (rejection_) exchange_->reject(std::move(*rejection_));
  return true;
}

void Transfer::publish_reply() {
  const auto write = [&](protobuf::Writer& out) {
    rights_.is_worker ? exchange_->write_reply(out) : exchange_->write_short_reply(out);
  };
  std::vector<protobuf::ExternalBytes> externals;
  protobuf::Writer counter(nullptr, &externals);
  write(counter);
  encoded_ = heap_block(counter.written());
  protobuf::Writer out(encoded_.get(), &externals);
  write(out);

  const auto append = [&](const std::byte* data, size_t size) {
    if (size) reply_.push_back({const_cast<std::byte*>(data), size});
  };
  size_t at = 0;
  for (const protobuf::ExternalBytes& external : externals) {
    append(encoded_.get() + at, external.at - at);
    append(external.bytes.data(), external.bytes.size());
    at = external.at;
  }
  append(encoded_.get() + at, out.written() - at);
  reply_header_ = {.size = static_cast<uint32_t>(out.size()),
                   .status = exchange_->failure() ? ReplyStatus::kError : ReplyStatus::kDone,
                   .label = static_cast<uint8_t>(exchange_->label()),
                   .writes = exchange_->writes(),
                   .zero = 0,
                   .version = exchange_->version()};
  trace_->reply_bytes = out.size();
  change_state(State::kRunning, State::kReplying);
}

std::vector<iovec> Transfer::reply_part(size_t part) const {
  const auto [first, last] = range_of_part(reply_header_.size, part, header_.parts);
  std::vector<iovec> buffers;
  buffers.reserve(1 + reply_.size());
  buffers.push_back({const_cast<ReplyHeader*>(&reply_header_), sizeof reply_header_});
  size_t start = 0;
  for (const iovec& buffer : reply_) {
    const size_t from = std::max(start, first), to = std::min(start + buffer.iov_len, last);
    if (from < to)
      buffers.push_back({static_cast<std::byte*>(buffer.iov_base) + (from - start), to - from});
    start += buffer.iov_len;
  }
  return buffers;
}

void Transfer::part_sent(Clock::time_point time) {
  if (--parts_unsent_ == 0) trace_->sent = time;
}

bool Transfer::abandon() {
  return change_state(State::kReceiving, State::kAbandoned) || state_ == State::kAbandoned;
}

size_t Transfer::largest_message() const {
  return std::max(header_.size, state_ == State::kReplying ? reply_header_.size : 0);
}

bool Transfer::change_state(State from, State to) {
  if (!state_.compare_exchange_strong(from, to)) return false;
  if (header_.parts == 1) return true;
  std::lock_guard lock(mutex_);
  for (int event_fd : event_fds_) eventfd_write(event_fd, 1);
  return true;
}

std::shared_ptr<Transfer> Transfers::join(const AddressedHeader& header, const Rights& rights,
                                          int event_fd) {
  check(header, rights);
  if (header.parts == 1) {
    auto transfer = std::make_shared<Transfer>(scheduler_, header, rights);
    transfer->join(header, rights, event_fd);
    return transfer;
  }
  std::lock_guard lock(mutex_);
  std::erase_if(incomplete_, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Transfer>& entry = incomplete_[header.transfer];
  std::shared_ptr<Transfer> transfer = entry.lock();
  if (!transfer) entry = transfer = std::make_shared<Transfer>(scheduler_, header, rights);
  if (transfer->join(header, rights, event_fd)) incomplete_.erase(header.transfer);
  return transfer;
}

void Transfers::check(const RequestHeader& header, const Rights& rights) const {
  const Method last = rights.is_worker ? Method::kStream : Method::kCompute;
  const size_t max_parts = rights.is_worker ? 1 : kMaxParts;
  // Client 0 is rejected because it stands for the server's own process, which may use the whole
  // queue.
  if (header.zero || header.method > last || header.part >= header.parts ||
      header.parts > max_parts || header.client == AdmissionControl::kOnlyClient) {
    throw Malformed("it sent something other than a request");
  }
  const size_t limit = scheduler_.engine().limits().max_message_bytes;
  if (header.size > limit + kFramingBytes) {
    throw Malformed(concat("it announced a request of ", format_bytes(header.size),
                           ", over the limit of ", format_bytes(limit)));
  }
}

}  // namespace hotrows::lanes
