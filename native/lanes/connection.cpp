#include "lanes/connection.h"

namespace hotrows::lanes {
namespace {

// A connection transfers about this much before the I/O thread serves the others.
constexpr size_t kBytesPerTurn = size_t{512} << 10;
constexpr size_t kBuffersPerSend = 128;
// Fewer bytes do not count as progress, or a byte now and then would keep a queue slot forever.
constexpr int64_t kProgressBytes = 4096;

}  // namespace

bool LaneConnection::receive_header() {
  const size_t size = rights.is_worker ? sizeof(AddressedHeader) : sizeof(RequestHeader);
  const std::span bytes = std::as_writable_bytes(std::span(&header, 1)).first(size);
  while (header_bytes_ < bytes.size()) {
    const size_t count = socket.receive(bytes.subspan(header_bytes_));
    if (!count) return false;
    header_bytes_ += count;
  }
  header_bytes_ = body_bytes_ = 0;
  queue_slot.reset();
  return true;
}

bool LaneConnection::receive_body() {
  const auto [first, last] = range_of_part(header.size, header.part, header.parts);
  std::array<std::byte, size_t{64} << 10> discarded;
  for (size_t moved = 0; first + body_bytes_ < last;) {
    if (moved >= kBytesPerTurn && !socket.has_unread_bytes()) return false;
    const size_t at = first + body_bytes_;
    std::byte* body = transfer->body();
    const size_t room = std::min(last - at, body ? kBytesPerTurn : discarded.size());
    const size_t count = socket.receive({body ? body + at : discarded.data(), room});
    if (!count) return false;
    body_bytes_ += count;
    total_bytes_ += count;
    moved += count;
    last_activity = Clock::now();
  }
  return true;
}

void LaneConnection::reject_input() {
  std::byte byte;
  if (socket.receive({&byte, 1})) throw Malformed("it sent more before it had read its reply");
}

void LaneConnection::start_reply() {
  reply_ = transfer->reply_part(header.part);
  next_buffer_ = 0;
}

bool LaneConnection::send() {
  for (size_t moved = 0; next_buffer_ < reply_.size();) {
    if (moved >= kBytesPerTurn) return false;
    std::array<iovec, kBuffersPerSend> buffers;
    size_t used = 0, left = kBytesPerTurn;
    for (const iovec& buffer : std::span(reply_).subspan(next_buffer_)) {
      if (left == 0 || used == buffers.size()) break;
      buffers[used] = {buffer.iov_base, std::min(buffer.iov_len, left)};
      left -= buffers[used++].iov_len;
    }
    const size_t count = socket.send({buffers.data(), used});
    if (!count) return false;
    consume(count);
    total_bytes_ += count;
    moved += count;
    last_activity = Clock::now();
  }
  return true;
}

void LaneConnection::consume(size_t bytes) {
  while (bytes) {
    iovec& buffer = reply_[next_buffer_];
    const size_t taken = std::min(bytes, buffer.iov_len);
    buffer = {static_cast<std::byte*>(buffer.iov_base) + taken, buffer.iov_len - taken};
    bytes -= taken;
    next_buffer_ += buffer.iov_len == 0;
  }
}

Clock::duration LaneConnection::time_without_progress(Clock::time_point now) {
  // A full socket takes no more until a third of its buffer is free, which on a slow link may be
  // long after the client has read some. So a reply's bytes count when they are acknowledged.
  const int64_t bytes = total_bytes_ - static_cast<int64_t>(socket.unacknowledged_bytes());
  if (bytes - bytes_at_progress_ >= kProgressBytes) {
    bytes_at_progress_ = bytes;
    last_progress_ = now;
  }
  return now - std::max(last_progress_, state_since);
}

void LaneConnection::send_not_run() noexcept try {
  ReplyHeader reply{};
  reply.status = ReplyStatus::kNotRun;
  const iovec buffer{&reply, sizeof reply};
  socket.send({&buffer, 1});
} catch (const std::exception&) {  // The client has gone already.
}

}  // namespace hotrows::lanes
