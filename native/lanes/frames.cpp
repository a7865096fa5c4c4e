#include "lanes/frames.h"

#include <utility>

#include "base/format.h"

namespace hotrows::lanes {
namespace {

constexpr size_t kHeadBytes = sizeof(RequestHead);

Memory unpinned(size_t bytes) {
  return Memory(new std::byte[bytes], [](std::byte* block) { delete[] block; });
}

}  // namespace

std::span<std::byte> FrameReader::room() {
  if (filled_ < kHeadBytes)
    return std::as_writable_bytes(std::span(&frame_.head, 1)).subspan(filled_);
  return std::span(frame_.body.get(), frame_.head.size).subspan(filled_ - kHeadBytes);
}

std::optional<Frame> FrameReader::filled(size_t count) {
  const RequestHead& head = frame_.head;
  if (count == 0 || (filled_ += count) < kHeadBytes) return std::nullopt;
  if (filled_ == kHeadBytes) {
    check_head();
    frame_.body = head.ask == Ask::kRows ? staging_.take(head.size) : unpinned(head.size);
  }
  if (filled_ < kHeadBytes + head.size) return std::nullopt;
  filled_ = 0;
  Frame whole = std::exchange(frame_, {});
  if (unlocked_) return whole;
  check_key(whole.bytes());
  return std::nullopt;
}

void FrameReader::check_head() const {
  const RequestHead& head = frame_.head;
  const bool plain = !(head.zeros[0] | head.zeros[1] | head.zeros[2]);
  if (!unlocked_) {
    if (plain && head.ask == Ask::kKey && head.size == door_.key.size()) return;
    throw Malformed("it did not begin with a key");
  }
  const Ask last = door_.for_workers ? Ask::kRelease : Ask::kRows;
  // Client 0 is the server's own process, which has all of the queue.
  if (!plain || head.ask == Ask::kKey || head.ask > last || head.client == 0) {
    throw Malformed("it sent something other than a read");
  }
  if (head.size > door_.largest_request) {
    throw Malformed(text("it announced a request of ", bytes_text(head.size),
                         ", over a lane's limit of ", bytes_text(door_.largest_request)));
  }
}

void FrameReader::check_key(Bytes offered) {
  // In constant time.
  volatile unsigned differences = 0;
  for (size_t i = 0; i < offered.size(); ++i) {
    differences = differences | (static_cast<uint8_t>(offered[i]) ^ uint8_t(door_.key[i]));
  }
  if (differences) throw WrongKey();
  unlocked_ = true;
}

}  // namespace hotrows::lanes
