#include "lanes/exchange.h"

#include "base/errors.h"
#include "base/format.h"
#include "wire/reply_writer.h"

namespace hotrows::lanes {
namespace {

constexpr size_t kSlowToValidate = size_t{512} << 10;

size_t reply_bytes(const Job& job) {
  size_t bytes = 0;
  for (const Op& op : job.ops) bytes += op.reply_bytes();
  return bytes;
}

}  // namespace

// Runs `work` and turns any error into an error reply. Stale is left for the caller to retry.
template <class Work>
void Exchange::catch_errors(Work work) try {
  work();
} catch (const Stale&) {
  throw;
} catch (const Error& error) {
  reject(error);
} catch (const DeviceError& error) {
  reject(Unavailable(device_failed(error.what())));
} catch (const std::bad_alloc&) {
  reject(OutOfMemory(kNoHostMemory));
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
  } else if (frame_.header.kind == RequestKind::kRows) {
    lay_out_rows();
  } else {
    lay_out_message();
  }
  return true;
}

// Builds the reply to a kRows request, whose format lanes/frames.h describes.
void Exchange::lay_out_rows() {
  header_.version = job_->version;
  encoded_.resize(job_->ops.size() * sizeof(uint32_t));
  append_buffer(encoded_.data(), encoded_.size());
  std::byte* word = encoded_.data();
  for (const Op& op : job_->ops) {
    const uint32_t dim = op.shape.back() | (op.has_absent_ids() ? kHasFound : 0);
    memcpy(word, &dim, sizeof dim);
    word += sizeof dim;
    append_buffer(op.rows, op.bytes());
  }
  for (const Op& op : job_->ops) {
    if (op.has_absent_ids()) append_buffer(op.found, op.selection.count);
  }
}

// Builds a protobuf reply for a worker. Large arrays are sent from the job's memory without a copy.
void Exchange::lay_out_message() {
  std::vector<protobuf::ExternalBytes> externals;
  protobuf::Writer counter(nullptr, &externals);
  write_reply(*job_, stream_id_, counter);
  encoded_.resize(counter.written());
  protobuf::Writer out(encoded_.data(), &externals);
  write_reply(*job_, stream_id_, out);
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

}  // namespace hotrows::lanes
