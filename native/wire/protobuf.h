// This file reads and writes protobuf's wire format. The engine avoids libprotobuf, which would
// copy every tensor and would be another library to ship.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/errors.h"

namespace hotrows::protobuf {

static_assert(std::endian::native == std::endian::little);

using Bytes = std::span<const std::byte>;

// A `Type` is a wire type, which says how a field's value is encoded.
enum class Type : uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

[[noreturn]] inline void malformed(const char* why) {
  throw InvalidRequest(std::string("malformed message: ") + why);
}

// A `Reader` iterates over the fields of a message. After `next`, call at most one getter. The
// following `next` skips the field if it was not read.
class Reader {
 public:
  explicit Reader(Bytes message) : rest_(message) {}

  bool next() {
    if (unread_) skip();
    if (rest_.empty()) return false;
    const uint64_t tag = raw_varint();
    field_ = tag >> 3;
    type_ = static_cast<Type>(tag & 7);
    if (field_ == 0) malformed("a field has number 0");
    return unread_ = true;
  }
  uint64_t field() const { return field_; }

  uint64_t varint() {
    expect(Type::kVarint);
    return raw_varint();
  }
  double fixed_double() {
    expect(Type::kFixed64);
    return raw<double>();
  }
  Bytes bytes() {
    expect(Type::kBytes);
    return take(raw_varint());
  }

  std::string_view string() {
    const Bytes raw = bytes();
    return {reinterpret_cast<const char*>(raw.data()), raw.size()};
  }
  uint64_t fixed64() {
    expect(Type::kFixed64);
    return raw<uint64_t>();
  }

  // These call `add` for each value of a repeated field, which may be packed or not.
  template <class Add>
  void each_varint(Add add) {
    if (type_ != Type::kBytes) return add(varint());
    for (Reader packed(bytes()); !packed.rest_.empty();) add(packed.raw_varint());
  }
  template <class Add>
  void each_fixed64(Add add) {
    if (type_ != Type::kBytes) return add(fixed64());
    for (Reader packed(bytes()); !packed.rest_.empty();) add(packed.raw<uint64_t>());
  }
  template <class Add>
  void each_float(Add add) {
    if (type_ == Type::kFixed32) return add(raw<float>());
    for (Reader packed(bytes()); !packed.rest_.empty();) add(packed.raw<float>());
  }

 private:
  void skip() {
    if (type_ == Type::kVarint) {
      raw_varint();
    } else if (type_ == Type::kFixed64 || type_ == Type::kFixed32) {
      take(type_ == Type::kFixed64 ? 8 : 4);
    } else {
      bytes();
    }
  }
  void expect(Type type) const {
    if (type_ != type) malformed("a field has the wrong wire type");
  }
  Bytes take(uint64_t count) {
    if (count > rest_.size()) malformed("it ends in the middle of a field");
    const Bytes taken = rest_.first(count);
    rest_ = rest_.subspan(count);
    unread_ = false;
    return taken;
  }
  template <class T>
  T raw() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  uint64_t raw_varint() {
    // Most numbers take one byte, and each string key comes with two of them.
    if (!rest_.empty() && rest_[0] < std::byte{0x80}) return raw<uint8_t>();
    return long_varint();
  }
  uint64_t long_varint() {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const uint64_t byte = raw<uint8_t>();
      value |= (byte & 0x7f) << shift;
      if (byte < 0x80) return value;
    }
    malformed("a number is over 10 bytes long");
  }

  Bytes rest_;
  uint64_t field_ = 0;
  Type type_ = Type::kVarint;
  bool unread_ = false;
};

// `ExternalBytes` is a large value that a Writer did not copy. In the message, it belongs at offset
// `at` of the Writer's output.
struct ExternalBytes {
  size_t at;
  Bytes bytes;
};

// A `Writer` serialises fields into a buffer. Without a buffer it only counts bytes, so callers run
// it twice: once to learn the size, and once to write.
class Writer {
 public:
  // If `externals` is given, large values are listed there instead of being copied.
  explicit Writer(std::byte* out = nullptr, std::vector<ExternalBytes>* externals = nullptr)
      : out_(out), externals_(externals) {}
  size_t size() const { return size_; }
  // Returns the number of bytes in the output buffer, which excludes external values.
  size_t written() const { return size_ - external_bytes_; }

  void varint(int field, uint64_t value) {
    tag(field, Type::kVarint);
    for (; value > 0x7f; value >>= 7) put(value | 0x80);
    put(value);
  }
  void fixed64(int field, uint64_t value) {
    tag(field, Type::kFixed64);
    copy(&value, sizeof value);
  }
  // If `data` is null, this leaves room for the caller to fill.
  void bytes(int field, const void* data, size_t count) {
    message(field, [&] { copy(data, count); });
  }
  void string(int field, std::string_view value) { bytes(field, value.data(), value.size()); }
  // Writes bytes that are not a field.
  void raw(const void* data, size_t count) { copy(data, count); }
  // Writes a nested message. Its length is always padded to five bytes, which the format allows, so
  // that it can be filled in after the body.
  template <class Body>
  void message(int field, Body body) {
    tag(field, Type::kBytes);
    const size_t at = written(), start = size_ += kLengthBytes;
    body();
    for (size_t i = 0; out_ && i < kLengthBytes; ++i) {
      const unsigned more = i + 1 < kLengthBytes ? 0x80 : 0;
      out_[at + i] = static_cast<std::byte>(((size_ - start) >> 7 * i & 0x7f) | more);
    }
  }
  // Writes padding into an unused field, so that the data of the next `bytes` field starts at a
  // multiple of `alignment`.
  void pad(int field, size_t alignment) {
    message(field, [&] {
      while ((size_ + 1 + kLengthBytes) % alignment) put(0);
    });
  }

 private:
  static constexpr size_t kLengthBytes = 5, kMinExternalBytes = 1024;

  void tag(int field, Type type) { put(field << 3 | static_cast<int>(type)); }
  void put(uint64_t byte) {
    if (out_) out_[written()] = static_cast<std::byte>(byte);
    ++size_;
  }
  void copy(const void* data, size_t count) {
    if (externals_ && count >= kMinExternalBytes) {
      if (out_) externals_->push_back({written(), {static_cast<const std::byte*>(data), count}});
      external_bytes_ += count;
    } else if (out_ && data && count) {
      std::memcpy(out_ + written(), data, count);
    }
    size_ += count;
  }

  std::byte* out_;
  std::vector<ExternalBytes>* externals_;
  size_t size_ = 0, external_bytes_ = 0;
};

// Returns the size of the message that `write` produces when it is called with a Writer.
template <class Write>
size_t encoded_size(Write write) {
  Writer counter;
  write(counter);
  return counter.size();
}

}  // namespace hotrows::protobuf
