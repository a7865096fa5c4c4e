#include "lanes/connection.h"

#include <netdb.h>
#include <sys/socket.h>

#include <utility>

#include "base/format.h"
#include "wire/reply_writer.h"

namespace hotrows::lanes {
namespace {

// These limit how much one connection transfers before the I/O thread serves the others.
constexpr size_t kBytesPerSend = size_t{512} << 10;
constexpr size_t kBuffersPerSend = 128;
constexpr int kCallsPerReceive = 4;

constexpr size_t kHeaderBytes = sizeof(RequestHeader);

// Returns the bytes that a socket call transferred, or 0 if it would have blocked. Throws
// PeerClosed.
size_t bytes_transferred(ssize_t result) {
  if (result > 0) return result;
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  throw PeerClosed();
}

constexpr size_t kSlowToValidate = size_t{512} << 10;

size_t reply_bytes(const Job& job) {
  size_t bytes = 0;
  for (const Op& op : job.ops) bytes += op.reply_bytes();
  return bytes;
}

}  // namespace

std::span<std::byte> FrameReader::free_space() {
  if (filled_ < kHeaderBytes)
    return std::as_writable_bytes(std::span(&frame_.header, 1)).subspan(filled_);
  return std::span(frame_.body.get(), frame_.header.size).subspan(filled_ - kHeaderBytes);
}

std::optional<Frame> FrameReader::advance(size_t count) {
  const RequestHeader& header = frame_.header;
  if (count == 0 || (filled_ += count) < kHeaderBytes) return std::nullopt;
  if (filled_ == kHeaderBytes) {
    check_header();
    frame_.body =
        header.kind == RequestKind::kRows ? staging_.take(header.size) : heap_block(header.size);
  }
  if (filled_ < kHeaderBytes + header.size) return std::nullopt;
  filled_ = 0;
  Frame whole = std::exchange(frame_, {});
  if (authenticated_) return whole;
  check_key(whole.bytes());
  return std::nullopt;
}

void FrameReader::check_header() const {
  const RequestHeader& header = frame_.header;
  const bool padding_is_zero = !(header.zeros[0] | header.zeros[1] | header.zeros[2]);
  if (!authenticated_) {
    if (padding_is_zero && header.kind == RequestKind::kKey && header.size == config_.key.size())
      return;
    throw Malformed("it did not begin with a key");
  }
  const RequestKind last = config_.for_workers ? RequestKind::kRelease : RequestKind::kRows;
  // Client 0 is rejected because it stands for the server's own process, which may use the whole
  // queue.
  if (!padding_is_zero || header.kind == RequestKind::kKey || header.kind > last ||
      header.client == 0) {
    throw Malformed("it sent something other than a read");
  }
  if (header.size > config_.largest_request) {
    throw Malformed(concat("it announced a request of ", format_bytes(header.size),
                           ", over a lane's limit of ", format_bytes(config_.largest_request)));
  }
}

void FrameReader::check_key(Bytes offered) {
  // The comparison takes constant time, so that timing reveals nothing about the key.
  volatile unsigned differences = 0;
  for (size_t i = 0; i < offered.size(); ++i) {
    differences = differences | (static_cast<uint8_t>(offered[i]) ^ uint8_t(config_.key[i]));
  }
  if (differences) throw WrongKey();
  authenticated_ = true;
}

// Runs `work` and turns any error into an error reply. Stale is left for the caller to retry.
template <class Work>
void Exchange::catch_errors(Work work) try {
  report_errors(work, [this](const Error& error) { reject(error); });
} catch (const Stale&) {
  throw;
} catch (const std::exception& error) {
  reject(Error("Error", concat("the server failed with ", quote(error.what()))));
}

void Exchange::reject(const Error& error) {
  error_ = error.name();
  header_.status = ReplyStatus::kError;
  encoded_.resize(protobuf::encoded_size([&](protobuf::Writer& out) { write_error(error, out); }));
  protobuf::Writer out(encoded_.data());
  write_error(error, out);
  job_.reset();
}

bool Exchange::slow_to_validate() const { return frame_.header.size >= kSlowToValidate; }

void Exchange::validate() {
  const RequestHeader& request_header = frame_.header;
  Envelope envelope{frame_.bytes(), request_header.kind == RequestKind::kWrite};
  catch_errors([&] {
    if (request_header.kind == RequestKind::kStream) envelope = parse_envelope(frame_.bytes());
    Request request = engine_.parse(envelope, request_header.client);
    request.staged = request_header.kind == RequestKind::kRows;
    const double timeout = std::min(envelope.timeout, request_header.timeout);
    job_ = engine_.validate(std::move(request), timeout - to_seconds(Clock::now() - arrived_));
  });
  stream_id_ = envelope.stream_id;
  header_.writes = envelope.writes;
  header_.op = op_label(job_ ? job_->op_kind() : std::nullopt, envelope.writes);
  if (job_ && request_header.kind == RequestKind::kRows && reply_bytes(*job_) > kLargestReply) {
    header_.status = ReplyStatus::kTooLarge;
    job_.reset();
  }
}

void Exchange::reserve() {
  if (job_) catch_errors([&] { engine_.reserve(*job_); });
}

bool Exchange::build_reply() {
  try {
    if (job_) catch_errors([&] { engine_.collect(*job_); });
  } catch (const Stale&) {
    job_.reset();
    return false;
  }
  buffers_.push_back({&header_, sizeof header_});
  if (!job_) {
    append_buffer(encoded_.data(), encoded_.size());
  } else {
    lay_out_message();
  }
  return true;
}

// Builds the reply's body. Large arrays are sent from the job's memory without a copy.
void Exchange::lay_out_message() {
  header_.version = job_->version;
  const auto write = [&](protobuf::Writer& out) {
    frame_.header.kind == RequestKind::kRows ? write_rows(*job_, out)
                                             : write_reply(*job_, stream_id_, out);
  };
  std::vector<protobuf::ExternalBytes> externals;
  protobuf::Writer counter(nullptr, &externals);
  write(counter);
  encoded_.resize(counter.written());
  protobuf::Writer out(encoded_.data(), &externals);
  write(out);
  size_t at = 0;
  for (const protobuf::ExternalBytes& external : externals) {
    append_buffer(encoded_.data() + at, external.at - at);
    append_buffer(external.bytes.data(), external.bytes.size());
    at = external.at;
  }
  append_buffer(encoded_.data() + at, encoded_.size() - at);
}

// Appends bytes to the reply, extending the last buffer if they directly follow it in memory.
void Exchange::append_buffer(const void* data, size_t size) {
  if (size == 0) return;
  header_.size += size;
  iovec& last = buffers_.back();
  if (static_cast<std::byte*>(last.iov_base) + last.iov_len == data) {
    last.iov_len += size;
  } else {
    buffers_.push_back({const_cast<void*>(data), size});
  }
}

void Exchange::sent(size_t bytes) {
  while (bytes) {
    iovec& buffer = buffers_[next_buffer_];
    const size_t taken = std::min(bytes, buffer.iov_len);
    buffer = {static_cast<std::byte*>(buffer.iov_base) + taken, buffer.iov_len - taken};
    bytes -= taken;
    next_buffer_ += buffer.iov_len == 0;
  }
}

AdmissionControl::QueueSlot Exchange::take_queue_slot() {
  return job_ && frame_.header.kind != RequestKind::kRows ? std::move(job_->queue_slot)
                                                          : AdmissionControl::QueueSlot();
}

void LaneConnection::greet() {
  const std::string& greeting = config.greeting;
  if (greeting.empty()) return;
  // A new socket's buffer always has room for the greeting.
  const ssize_t sent = ::send(socket.get(), greeting.data(), greeting.size(), MSG_NOSIGNAL);
  if (bytes_transferred(sent) != greeting.size()) throw PeerClosed();
}

std::optional<Frame> LaneConnection::receive() {
  for (int call = 0; call < kCallsPerReceive; ++call) {
    const std::span space = reader.free_space();
    const size_t count = bytes_transferred(
        recv(socket.get(), space.data(), std::min(space.size(), kBytesPerSend), 0));
    if (count) last_activity = Clock::now();
    if (std::optional<Frame> frame = reader.advance(count)) {
      queue_slot.reset();
      if (frame->header.kind != RequestKind::kRelease) return frame;
    }
    if (count < space.size()) break;
  }
  return std::nullopt;
}

bool LaneConnection::send() {
  std::array<iovec, kBuffersPerSend> buffers;
  msghdr message{};
  message.msg_iov = buffers.data();
  size_t left = kBytesPerSend;
  for (const iovec& buffer : exchange->unsent()) {
    if (left == 0 || message.msg_iovlen == buffers.size()) break;
    const size_t size = std::min(buffer.iov_len, left);
    buffers[message.msg_iovlen++] = {buffer.iov_base, size};
    left -= size;
  }
  if (const size_t count = bytes_transferred(sendmsg(socket.get(), &message, MSG_NOSIGNAL))) {
    exchange->sent(count);
    last_activity = Clock::now();
  }
  return exchange->unsent().empty();
}

std::string LaneConnection::peer() const {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  char host[NI_MAXHOST], port[NI_MAXSERV];
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (getpeername(socket.get(), generic, &size) ||
      getnameinfo(generic, size, host, sizeof host, port, sizeof port,
                  NI_NUMERICHOST | NI_NUMERICSERV)) {
    return "a client";
  }
  return concat(host, ":", port);
}

}  // namespace hotrows::lanes
