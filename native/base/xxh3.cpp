#include "base/xxh3.h"

#include <bit>
#include <cstring>

namespace hotrows {
namespace {

constexpr uint64_t kPrime32[] = {0x9e3779b1, 0x85ebca77, 0xc2b2ae3d};
constexpr uint64_t kPrime64[] = {0x9e3779b185ebca87, 0xc2b2ae3d27d4eb4f, 0x165667b19e3779f9,
                                 0x85ebca77c2b2ae63, 0x27d4eb2f165667c5};
constexpr uint64_t kMix[] = {0x165667919e3779f9, 0x9fb21c651e98df25};
constexpr uint64_t kSecret[] = {
    0xbe4ba423396cfeb8, 0x1cad21f72c81017c, 0xdb979083e96dd4de, 0x1f67b3b7a4a44072,
    0x78e5c0cc4ee679cb, 0x2172ffcc7dd05a82, 0x8e2443f7744608b8, 0x4c263a81e69035e0,
    0xcb00c391bb52283c, 0xa32e531b8b65d088, 0x4ef90da297486471, 0xd8acdea946ef1938,
    0x3f349ce33f76faa8, 0x1d4f0bc7c7bbdcf9, 0x3159b4cd4be0518a, 0x647378d9c97e9fc8,
    0xc3ebd33483acc5ea, 0xeb6313faffa081c5, 0x49daf0b751dd0d17, 0x9e68d429265516d3,
    0xfca1477d58be162b, 0xce31d07ad1b8f88f, 0x280416958f3acb45, 0x7e404bbbcafbd7af};

template <class T = uint64_t>
uint64_t word(const void* bytes, size_t at) {
  T value;
  std::memcpy(&value, static_cast<const char*>(bytes) + at, sizeof value);
  return value;
}

uint64_t secret(size_t at) { return word(kSecret, at); }

uint64_t fold(uint64_t a, uint64_t b) {
  const auto product = static_cast<unsigned __int128>(a) * b;
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

uint64_t avalanche(uint64_t x) {
  x = (x ^ x >> 37) * kMix[0];
  return x ^ x >> 32;
}

uint64_t up_to_3(const char* in, size_t size) {
  const auto byte = [&](size_t at) { return word<uint8_t>(in, at); };
  uint64_t x = secret(56) ^ secret(64);
  if (size) {
    x = word<uint32_t>(kSecret, 0) ^ word<uint32_t>(kSecret, 4) ^
        (byte(size - 1) | size << 8 | byte(0) << 16 | byte(size / 2) << 24);
  }
  x = (x ^ x >> 33) * kPrime64[1];
  x = (x ^ x >> 29) * kPrime64[2];
  return x ^ x >> 32;
}

uint64_t up_to_8(const char* in, size_t size) {
  uint64_t x =
      (word<uint32_t>(in, 0) << 32 | word<uint32_t>(in, size - 4)) ^ secret(8) ^ secret(16);
  x = (x ^ std::rotl(x, 49) ^ std::rotl(x, 24)) * kMix[1];
  x = (x ^ ((x >> 35) + size)) * kMix[1];
  return x ^ x >> 28;
}

uint64_t up_to_16(const char* in, size_t size) {
  const uint64_t low = word(in, 0) ^ secret(24) ^ secret(32);
  const uint64_t high = word(in, size - 8) ^ secret(40) ^ secret(48);
  return avalanche(size + __builtin_bswap64(low) + high + fold(low, high));
}

uint64_t up_to_240(const char* in, size_t size) {
  const auto pair = [&](size_t at, size_t key) {
    return fold(word(in, at) ^ secret(key), word(in, at + 8) ^ secret(key + 8));
  };
  uint64_t sum = size * kPrime64[0];
  if (size <= 128) {
    for (size_t i = 0; i <= (size - 1) / 32; ++i) {
      sum += pair(16 * i, 32 * i) + pair(size - 16 * (i + 1), 32 * i + 16);
    }
    return avalanche(sum);
  }
  for (size_t i = 0; i < 8; ++i) sum += pair(16 * i, 16 * i);
  sum = avalanche(sum);
  for (size_t i = 8; i < size / 16; ++i) sum += pair(16 * i, 16 * (i - 8) + 3);
  return avalanche(sum + pair(size - 16, 119));
}

uint64_t up_to_a_block(const char* in, size_t size) {
  uint64_t lanes[] = {kPrime32[2], kPrime64[0], kPrime64[1], kPrime64[2],
                      kPrime64[3], kPrime32[1], kPrime64[4], kPrime32[0]};
  const auto stripe = [&](size_t at, size_t key) {
    for (size_t i = 0; i < 8; ++i) {
      const uint64_t value = word(in, at + 8 * i), keyed = value ^ secret(key + 8 * i);
      lanes[i ^ 1] += value;
      lanes[i] += (keyed & 0xffffffff) * (keyed >> 32);
    }
  };
  for (size_t n = 0; n < (size - 1) / 64; ++n) stripe(64 * n, 8 * n);
  stripe(size - 64, sizeof kSecret - 71);
  uint64_t sum = size * kPrime64[0];
  for (size_t i = 0; i < 8; i += 2) {
    sum += fold(lanes[i] ^ secret(11 + 8 * i), lanes[i + 1] ^ secret(19 + 8 * i));
  }
  return avalanche(sum);
}

}  // namespace

uint64_t xxh3(std::string_view bytes) {
  const size_t size = bytes.size();
  if (size <= 3) return up_to_3(bytes.data(), size);
  if (size <= 8) return up_to_8(bytes.data(), size);
  if (size <= 16) return up_to_16(bytes.data(), size);
  return size <= 240 ? up_to_240(bytes.data(), size) : up_to_a_block(bytes.data(), size);
}

}  // namespace hotrows
