#include "lanes/exchange.h"

#include "base/errors.h"
#include "base/format.h"
#include "wire/messages.h"

namespace hotrows::lanes {
namespace {

constexpr size_t kSlowToCheck = size_t{512} << 10;

size_t bytes_of_rows(const Job& job) {
  size_t bytes = 0;
  for (const Op& op : job.ops) bytes += op.bytes() + op.reports_found() * op.selection.count;
  return bytes;
}

}  // namespace

template <class Work>
void Exchange::attempt(Work work) try {
  work();
} catch (const Stale&) {
  throw;
} catch (const Error& error) {
  refuse(error);
} catch (const DeviceError& error) {
  refuse(Unavailable(device_failed(error.what())));
} catch (const std::bad_alloc&) {
  refuse(OutOfMemory(kNoHostMemory));
} catch (const std::exception& error) {
  refuse(Error("Error", text("the server failed with ", quote(error.what()))));
}

void Exchange::refuse(const Error& error) {
  error_ = error.name();
  head_.answer = Answer::kError;
  words_ = encode_error(error);
  job_.reset();
}

bool Exchange::slow_to_check() const { return frame_.head.size >= kSlowToCheck; }

void Exchange::check() {
  const RequestHead& asked = frame_.head;
  Envelope envelope{0, INFINITY, asked.ask == Ask::kWrite, frame_.bytes()};
  attempt([&] {
    if (asked.ask == Ask::kStream) {
      check_envelope(envelope = parse_envelope(frame_.bytes()));
      stream_id_ = envelope.id;
    }
    Request request =
        parse_request(*envelope.body, envelope.writes, engine_.limits().max_message_bytes);
    request.client = asked.client;
    request.message = *envelope.body;
    request.staged = asked.ask == Ask::kRows;
    const std::chrono::duration<double> spent = Clock::now() - arrived_;
    job_ = engine_.check(std::move(request),
                         std::min(envelope.timeout, asked.timeout) - spent.count());
  });
  head_.writes = envelope.writes;
  head_.op = op_label(job_ ? job_->op_kind() : std::nullopt, envelope.writes);
  if (job_ && asked.ask == Ask::kRows && bytes_of_rows(*job_) > kLargestReply) {
    head_.answer = Answer::kTooLarge;
    job_.reset();
  }
}

void Exchange::reserve() {
  if (job_) attempt([&] { engine_.reserve(*job_); });
}

bool Exchange::answer() {
  try {
    if (job_) attempt([&] { engine_.collect(*job_); });
  } catch (const Stale&) {
    job_.reset();
    return false;
  }
  pieces_.push_back({&head_, sizeof head_});
  if (!job_) {
    add(words_.data(), words_.size());
  } else if (frame_.head.ask == Ask::kRows) {
    lay_out_rows();
  } else {
    lay_out_message();
  }
  return true;
}

void Exchange::lay_out_rows() {
  head_.version = job_->version;
  words_.resize(job_->ops.size() * sizeof(uint32_t));
  add(words_.data(), words_.size());
  std::byte* word = words_.data();
  for (const Op& op : job_->ops) {
    const uint32_t dim = op.shape.back() | (op.lacks_some() ? kHasFound : 0);
    memcpy(word, &dim, sizeof dim);
    word += sizeof dim;
    add(op.rows, op.bytes());
  }
  for (const Op& op : job_->ops) {
    if (op.lacks_some()) add(op.found, op.selection.count);
  }
}

void Exchange::lay_out_message() {
  std::vector<protobuf::Loan> loans;
  protobuf::Writer counter(nullptr, &loans);
  write_reply(*job_, stream_id_, counter);
  words_.resize(counter.written());
  protobuf::Writer out(words_.data(), &loans);
  write_reply(*job_, stream_id_, out);
  size_t at = 0;
  for (const protobuf::Loan& loan : loans) {
    add(words_.data() + at, loan.at - at);
    add(loan.bytes.data(), loan.bytes.size());
    at = loan.at;
  }
  add(words_.data() + at, words_.size() - at);
}

void Exchange::add(const void* data, size_t size) {
  if (size == 0) return;
  head_.size += size;
  iovec& last = pieces_.back();
  if (static_cast<std::byte*>(last.iov_base) + last.iov_len == data) {
    last.iov_len += size;
  } else {
    pieces_.push_back({const_cast<void*>(data), size});
  }
}

void Exchange::sent(size_t bytes) {
  while (bytes) {
    iovec& piece = pieces_[next_piece_];
    const size_t taken = std::min(bytes, piece.iov_len);
    piece = {static_cast<std::byte*>(piece.iov_base) + taken, piece.iov_len - taken};
    bytes -= taken;
    next_piece_ += piece.iov_len == 0;
  }
}

Admission::Place Exchange::keep_place() {
  return job_ && frame_.head.ask != Ask::kRows ? std::move(job_->place) : Admission::Place();
}

}  // namespace hotrows::lanes
