#include "request/write_id.h"

#include "base/errors.h"
#include "base/format.h"
#include "base/random.h"
#include "base/xxh3.h"
#include "request/validate_values.h"

namespace hotrows {
namespace {

constexpr size_t kMaxIdBytes = 128;
// This prefix marks ids that the SDK's `new_write_id` generated. The proto's WriteRequest documents
// it.
constexpr std::string_view kGeneratedPrefix = "hotrows-auto-";

// The tensors in this file have not been validated yet, so their fields may be inconsistent.
bool is_integer(DType dtype) { return dtype >= DType::kInt32 && dtype <= DType::kUInt64; }

size_t count_of(const std::optional<Tensor>& tensor) {
  if (!tensor) return 0;
  return tensor->data.size() / size_of(tensor->dtype) + tensor->ints.size() +
         tensor->floats.size() + tensor->strings.size();
}

uint64_t hash_of(std::string_view text) { return xxh3(text.substr(0, kLongestHashed)); }

uint64_t unordered_digest_of(const Tensor& ids) {
  uint64_t sum = 0;
  for (int64_t id : ids.ints) sum += mix(id + kGolden);
  for (std::string_view id : ids.strings) sum += hash_of(id);
  if (!is_integer(ids.dtype)) return sum;
  const size_t count = ids.data.size() / size_of(ids.dtype);
  for (size_t i = 0; i < count; ++i) sum += mix(integer_at(ids, i) + kGolden);
  return sum;
}

// A `ContentDigest` hashes the contents of a write. It sums 64-bit words, each mixed with its
// position, so changing any one word changes the digest. XXH3 lacks that guarantee: for some values
// of one word it ignores the next word.
class ContentDigest {
 public:
  uint64_t value() const { return sum_ ? sum_ : 1; }

  void add(uint64_t number) { sum_ += mix(number + (position_ += kStep)); }

  void add_op(const OpRequest& op) {
    if (op.features) add(~op.tables().size());  // No name has such a length.
    for (const std::string& table : op.tables()) add_string(table);
    add(static_cast<uint64_t>(op.kind));
    add(static_cast<uint64_t>(op.missing));
    add(op.pooled ? 1 + static_cast<uint64_t>(op.mode) : 0);
    // Without lengths or offsets, the shape of the ids says where bags end.
    const bool shaped = op.pooled && op.ids && op.ids->shape.size() == 2;
    add(shaped ? op.ids->shape[0] : 0);
    add(op.padding_id.has_value() + 2 * op.padding_key.has_value() + 4 * op.lr.has_value());
    add(op.padding_id.value_or(0));
    add_string(op.padding_key.value_or(""));
    add(bit_cast<uint64_t>(op.lr.value_or(0)));
    for (const auto* tensor : {&op.ids, &op.lengths, &op.offsets, &op.weights, &op.values}) {
      add(count_of(*tensor));
      if (*tensor) add_tensor(**tensor);
    }
  }

 private:
  void add_tensor(const Tensor& tensor) {
    if (tensor.on_device) throw std::logic_error("a named write has an array on the device");
    for (std::string_view string : tensor.strings) add_string(string);
    add_bytes(std::as_bytes(std::span(tensor.ints)));
    add_bytes(std::as_bytes(std::span(tensor.floats)));
    const size_t count = tensor.data.size() / size_of(tensor.dtype);
    if (tensor.dtype == DType::kInt32 || tensor.dtype == DType::kUInt32) {
      add_widened<int64_t>(count, [&](size_t i) { return integer_at(tensor, i); });
    } else if (tensor.dtype == DType::kFloat16 || tensor.dtype == DType::kBFloat16) {
      with_type(tensor.dtype, [&]<class T>(T value) {
        add_widened<float>(count, [&](size_t i) {
          memcpy(&value, &tensor.data[i * sizeof value], sizeof value);
          return widen(value);
        });
      });
    } else {
      add_bytes(tensor.data);
    }
  }

  void add_string(std::string_view string) {
    add(string.size());
    add_bytes(std::as_bytes(std::span(string)));
  }

  void add_bytes(std::span<const std::byte> bytes) {
    // The compiler must assume that `bytes` aliases the members, so the loop uses a local copy that
    // can stay in registers.
    ContentDigest digest = *this;
    for (uint64_t word; bytes.size() >= sizeof word; bytes = bytes.subspan(sizeof word)) {
      memcpy(&word, bytes.data(), sizeof word);
      digest.add(word);
    }
    if (uint64_t rest = 0; !bytes.empty()) {
      memcpy(&rest, bytes.data(), bytes.size());
      digest.add(rest);
    }
    *this = digest;
  }

  // Adds the values as if they were an array of `Wide`, so the digest does not depend on their
  // dtype.
  template <class Wide, class Read>
  void add_widened(size_t count, Read read) {
    Wide block[256];
    for (size_t first = 0; first < count; first += std::size(block)) {
      const size_t size = std::min(std::size(block), count - first);
      for (size_t i = 0; i < size; ++i) block[i] = read(first + i);
      add_bytes(std::as_bytes(std::span(block, size)));
    }
  }

  // This is an arbitrary odd number. The usual choice, kGolden, is avoided because many hashed ids
  // are multiples of it.
  static constexpr uint64_t kStep = 0xa6e465cd8207c913;
  uint64_t sum_ = 0, position_ = 0;
};

void check_id_and_retry(const Request& request) {
  const std::string& id = request.write_id;
  if (id.size() > kMaxIdBytes) {
    throw InvalidRequest(
        concat("write_id ", quote(id), " is over the limit of ", kMaxIdBytes, " bytes"));
  }
  if (request.retry && (id.empty() || !request.retry->epoch)) {
    throw InvalidRequest(
        "a retry needs the write's write_id, and the epoch of the server that it was first sent "
        "to");
  }
  if (request.retry && !(request.retry->age >= 0)) {
    throw InvalidRequest(
        concat("a retry's age must be at least 0 seconds, not ", request.retry->age));
  }
}

}  // namespace

uint64_t digest_of_contents(const Request& request) {
  ContentDigest digest;
  for (const OpRequest& op : request.ops) digest.add_op(op);
  return digest.value();
}

std::optional<WriteId> WriteId::of(const Request& request) {
  check_id_and_retry(request);
  const std::string& id = request.write_id;
  if (id.empty()) return std::nullopt;
  uint64_t structure = 0, keys = 0;
  bool on_device = false;
  for (const OpRequest& op : request.ops) {
    for (const std::string& table : op.tables())
      structure = mix(structure + hash_of(table) + static_cast<int>(op.kind));
    structure = mix(structure + count_of(op.ids));
    on_device |= op.ids && op.ids->on_device;
    if (op.ids && !on_device) keys = mix(keys + unordered_digest_of(*op.ids));
  }
  const bool named = !id.starts_with(kGeneratedPrefix);
  uint64_t contents = 0;
  if (named) contents = request.digest ? request.digest : digest_of_contents(request);
  return WriteId{xxh3(id),
                 static_cast<uint32_t>(xxh3(id + '+')),
                 named ? WriteIdKind::kNamed : WriteIdKind::kGenerated,
                 static_cast<uint16_t>(structure),
                 static_cast<uint16_t>(on_device ? 0 : keys % UINT16_MAX + 1),
                 contents,
                 request.retry,
                 Clock::now()};
}

}  // namespace hotrows
