#include "lanes/frames.h"

#include <utility>

#include "base/format.h"

namespace hotrows::lanes {
namespace {

constexpr size_t kHeaderBytes = sizeof(RequestHeader);

Memory unpinned(size_t bytes) {
  return Memory(new std::byte[bytes], [](std::byte* block) { delete[] block; });
}

}  // namespace

std::span<std::byte> FrameReader::room() {
  if (filled_ < kHeaderBytes)
    return std::as_writable_bytes(std::span(&frame_.header, 1)).subspan(filled_);
  return std::span(frame_.body.get(), frame_.header.size).subspan(filled_ - kHeaderBytes);
}

std::optional<Frame> FrameReader::filled(size_t count) {
  const RequestHeader& header = frame_.header;
  if (count == 0 || (filled_ += count) < kHeaderBytes) return std::nullopt;
  if (filled_ == kHeaderBytes) {
    check_header();
    frame_.body =
        header.kind == RequestKind::kRows ? staging_.take(header.size) : unpinned(header.size);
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
  const bool plain = !(header.zeros[0] | header.zeros[1] | header.zeros[2]);
  if (!authenticated_) {
    if (plain && header.kind == RequestKind::kKey && header.size == config_.key.size()) return;
    throw Malformed("it did not begin with a key");
  }
  const RequestKind last = config_.for_workers ? RequestKind::kRelease : RequestKind::kRows;
  // Client 0 is the server's own process, which has all of the queue.
  if (!plain || header.kind == RequestKind::kKey || header.kind > last || header.client == 0) {
    throw Malformed("it sent something other than a read");
  }
  if (header.size > config_.largest_request) {
    throw Malformed(concat("it announced a request of ", format_bytes(header.size),
                           ", over a lane's limit of ", format_bytes(config_.largest_request)));
  }
}

void FrameReader::check_key(Bytes offered) {
  // In constant time.
  volatile unsigned differences = 0;
  for (size_t i = 0; i < offered.size(); ++i) {
    differences = differences | (static_cast<uint8_t>(offered[i]) ^ uint8_t(config_.key[i]));
  }
  if (differences) throw WrongKey();
  authenticated_ = true;
}

}  // namespace hotrows::lanes
