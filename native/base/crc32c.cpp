#include "base/crc32c.h"

#include <array>
#include <cstring>

namespace hotrows {
namespace {

// These numbers are polynomials over GF(2), with the constant term in the top bit.
constexpr uint32_t kModulus = 0x82f63b78, kOne = 1u << 31;

constexpr uint32_t times_x(uint32_t a) { return a >> 1 ^ (kModulus & -(a & 1)); }

constexpr uint32_t times(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (; a; a <<= 1, b = times_x(b)) product ^= b & -(a >> 31);
  return product;
}

// Returns the polynomial by which appending `bytes` zero bytes multiplies a remainder.
constexpr uint32_t shift_by(uint64_t bytes) {
  uint32_t power = kOne;
  for (uint32_t square = kOne >> 8; bytes; bytes >>= 1, square = times(square, square)) {
    if (bytes & 1) power = times(power, square);
  }
  return power;
}

constexpr auto kByteTable = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < 256; ++byte) table[byte] = times(byte, shift_by(1));
  return table;
}();

#ifdef __x86_64__
// Consumes all whole 8-byte words of `data`, and returns the new remainder. The CRC instruction's
// latency is three times its issue interval, so three blocks are checksummed at once and then
// joined.
__attribute__((target("sse4.2"))) uint32_t take_words(std::span<const std::byte>& data,
                                                      uint64_t remainder) {
  constexpr size_t kBlock = 8192, kWord = sizeof(uint64_t);
  constexpr uint32_t kShift = shift_by(kBlock);
  const auto word = [&](size_t at) {
    uint64_t value;
    memcpy(&value, data.data() + at, kWord);
    return value;
  };
  for (; data.size() >= 3 * kBlock; data = data.subspan(3 * kBlock)) {
    uint64_t second = 0, third = 0;
    for (size_t at = 0; at < kBlock; at += kWord) {
      remainder = __builtin_ia32_crc32di(remainder, word(at));
      second = __builtin_ia32_crc32di(second, word(at + kBlock));
      third = __builtin_ia32_crc32di(third, word(at + 2 * kBlock));
    }
    remainder = times(times(remainder, kShift) ^ second, kShift) ^ third;
  }
  for (; data.size() >= kWord; data = data.subspan(kWord)) {
    remainder = __builtin_ia32_crc32di(remainder, word(0));
  }
  return remainder;
}
#endif

}  // namespace

uint32_t crc32c(std::span<const std::byte> data) {
  uint32_t remainder = ~0u;
#ifdef __x86_64__
  if (__builtin_cpu_supports("sse4.2")) remainder = take_words(data, remainder);
#endif
  for (std::byte byte : data) {
    remainder = remainder >> 8 ^ kByteTable[(remainder ^ static_cast<uint8_t>(byte)) & 255];
  }
  return ~remainder;
}

uint32_t join_crc32c(uint32_t first, uint32_t second, uint64_t second_bytes) {
  return times(first, shift_by(second_bytes)) ^ second;
}

}  // namespace hotrows
