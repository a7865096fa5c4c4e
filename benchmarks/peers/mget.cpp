// This file is a Valkey client that does only one thing: it reads rows of one size into an array.
//
// It knows the exact form of each reply, so it needs no parser and allocates nothing for a row.
// That makes it faster than a client built on hiredis.

#include <sys/socket.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

namespace {

// Valkey starts on the first commands while the client is still writing the later ones.
constexpr size_t kSendBytes = 8 << 10;

// A `Receiver` reads a socket through a buffer that is small enough to stay in the CPU's cache.
class Receiver {
 public:
  explicit Receiver(int socket) : socket_(socket) {}

  bool read(char* into, size_t size) {
    if (!fill(size)) return false;
    std::memcpy(into, buffer_ + start_, size);
    start_ += size;
    return true;
  }

  bool expect(std::string_view text) {
    // The reply for an absent key is shorter than the text, so each byte is awaited by itself.
    for (char expected : text) {
      if (!fill(1) || buffer_[start_++] != expected) return false;
    }
    return true;
  }

 private:
  bool fill(size_t size) {
    while (end_ - start_ < size) {
      std::memmove(buffer_, buffer_ + start_, end_ - start_);
      end_ -= start_;
      start_ = 0;
      ssize_t count = recv(socket_, buffer_ + end_, sizeof buffer_ - end_, 0);
      if (count <= 0) return false;
      end_ += count;
    }
    return true;
  }

  int socket_;
  size_t start_ = 0, end_ = 0;
  char buffer_[1 << 18];
};

// Appends an MGET of the keys that `valkey_keys` in servers.py gives for these ids.
void append_command(std::string& text, const int64_t* ids, size_t count) {
  text += "*" + std::to_string(count + 1) + "\r\n$4\r\nMGET\r\n";
  for (size_t i = 0; i < count; ++i) {
    size_t size = (std::bit_width(uint32_t(ids[i])) + 7) / 8;
    char field[10] = {'$', char('0' + size), '\r', '\n'};
    std::memcpy(field + 4, ids + i, 4);
    std::memcpy(field + 4 + size, "\r\n", 2);
    text.append(field, size + 6);
  }
}

}  // namespace

// Sends pipelined MGETs of `batch` keys each, and returns whether every row came back.
extern "C" bool mget(int socket, const int64_t* ids, size_t count, size_t batch, char* rows,
                     size_t row_bytes) {
  std::string text;
  for (size_t first = 0; first < count; first += batch) {
    append_command(text, ids + first, std::min(batch, count - first));
    if (text.size() < kSendBytes && first + batch < count) continue;
    if (send(socket, text.data(), text.size(), MSG_NOSIGNAL) != ssize_t(text.size())) return false;
    text.clear();
  }
  Receiver replies(socket);
  const std::string row_header = "$" + std::to_string(row_bytes) + "\r\n";
  for (size_t i = 0; i < count; ++i) {
    if (i % batch == 0 &&
        !replies.expect("*" + std::to_string(std::min(batch, count - i)) + "\r\n"))
      return false;
    if (!replies.expect(row_header) || !replies.read(rows + i * row_bytes, row_bytes) ||
        !replies.expect("\r\n"))
      return false;
  }
  return true;
}
