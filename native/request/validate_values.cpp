#include "request/validate_values.h"

#include <algorithm>
#include <iomanip>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "base/errors.h"
#include "base/format.h"
#include "base/vectorise.h"
#include "base/xxh3.h"

namespace hotrows {
namespace {

template <class T>
T load(const std::byte* data, size_t index) {
  T value;
  memcpy(&value, data + index * sizeof(T), sizeof(T));
  return value;
}

// Returns the first index for which `bad` is true, or `count` if there is none. The first pass has
// no early exit, so that the compiler can vectorise it.
template <class Bad>
size_t first_where(size_t count, Bad bad) {
  unsigned any = 0;
  for (size_t i = 0; i < count; ++i) any |= bad(i);
  size_t at = any ? 0 : count;
  while (at < count && !bad(at)) ++at;
  return at;
}

HOTROWS_VECTORISED size_t first_invalid_id(const int64_t* ids, const Selection& selection,
                                           const RowsView& rows) {
  const int64_t allowed = selection.has_padding ? selection.padding : 0;
  return first_where(selection.count,
                     [&](size_t i) { return !rows.has(ids[i]) & (ids[i] != allowed); });
}

HOTROWS_VECTORISED size_t first_out_of_range(const void* values, DType dtype, size_t count,
                                             float limit) {
  size_t at = count;
  with_type(dtype, [&]<class T>(T) {
    const T* typed = static_cast<const T*>(values);
    at = first_where(count, [&](size_t i) { return !within(typed[i], limit); });
  });
  return at;
}

ErrorFields out_of_range_at(size_t position) {
  return {.reason = "VALUE_OUT_OF_RANGE", .advice = "nothing was written", .position = position};
}

int64_t length_at(const Tensor& lengths, size_t position) {
  const int64_t length = integer_at(lengths, position);
  if (length >= 0) return length;
  throw InvalidRequest(concat("length ", length, " at position ", position, " is negative"),
                       {.position = position});
}

void offsets_from_lengths(const Tensor& lengths, const Op& op, uint32_t* offsets) {
  const uint32_t bags = op.selection.bags;
  double sum = offsets[0] = 0;
  for (uint32_t bag = 0; bag < bags; ++bag) {
    const int64_t length = length_at(lengths, size_t{op.column.index} * bags + bag);
    sum += length;
    offsets[bag + 1] = offsets[bag] + static_cast<uint32_t>(length);
  }
  check_sum_of_lengths(sum, op.selection.count);
}

}  // namespace

int64_t integer_at(const Tensor& tensor, size_t index) {
  if (tensor.dtype == DType::kInt32) return load<int32_t>(tensor.data.data(), index);
  if (tensor.dtype == DType::kUInt32) return load<uint32_t>(tensor.data.data(), index);
  return load<int64_t>(tensor.data.data(), index);
}

void copy_integers(const Tensor& from, int64_t* to) {
  if (from.data.empty()) return;
  if (size_of(from.dtype) == sizeof *to) {
    memcpy(to, from.data.data(), from.data.size());
    return;
  }
  const size_t count = from.data.size() / size_of(from.dtype);
  for (size_t i = 0; i < count; ++i) to[i] = integer_at(from, i);
}

bool stream_ids(const Tensor& from, int64_t* to, uint64_t rows) {
  const size_t count = from.data.size() / sizeof *to;
  size_t at = 0;
  bool within = true;
#ifdef __SSE2__
  const __m128i last = _mm_set1_epi64x(rows - 1);
  __m128i signs = _mm_setzero_si128();
  // This prefetches explicitly, because the hardware prefetcher stops at the end of each page.
  constexpr size_t kIdsPerCacheLine = 8, kPrefetchDistance = 128;
  const auto* const source = reinterpret_cast<const __m128i*>(from.data.data());
  for (; at + kIdsPerCacheLine <= count; at += kIdsPerCacheLine) {
    __builtin_prefetch(source + std::min(at + kPrefetchDistance, count) / 2, 0, 2);
    for (size_t pair = at / 2; pair < (at + kIdsPerCacheLine) / 2; ++pair) {
      const __m128i ids = _mm_loadu_si128(source + pair);
      signs = _mm_or_si128(signs, _mm_or_si128(ids, _mm_sub_epi64(last, ids)));
      _mm_stream_si128(reinterpret_cast<__m128i*>(to) + pair, ids);
    }
  }
  _mm_sfence();
  within = !_mm_movemask_pd(_mm_castsi128_pd(signs));
#endif
  for (; at < count; ++at) within &= uint64_t(to[at] = load<int64_t>(from.data.data(), at)) < rows;
  return within;
}

int64_t hash_of_key(std::string_view string, std::optional<size_t> position) {
  if (string.size() <= kLongestHashed && is_utf8(string)) return xxh3(string);
  throw InvalidRequest(concat(position ? "key " : "the padding id ", quote(string),
                              position ? concat(" at position ", *position) : "",
                              string.size() > kLongestHashed
                                  ? concat(" is over the limit of ", kLongestHashed, " bytes")
                                  : " is not valid UTF-8"),
                       {.position = position});
}

double sum_of_lengths(const Tensor& lengths, uint32_t column, uint32_t bags) {
  double sum = 0;
  for (uint32_t bag = 0; bag < bags; ++bag) sum += length_at(lengths, size_t{column} * bags + bag);
  return sum;
}

void check_sum_of_lengths(double sum, size_t ids) {
  if (sum == ids) return;
  throw InvalidRequest(concat("lengths add up to ", std::fixed, std::setprecision(0), sum,
                              ", but there are ", ids, " ids"));
}

void copy_offsets(const OpRequest& request, const Op& op, uint32_t* offsets) {
  if (request.lengths) return offsets_from_lengths(*request.lengths, op, offsets);
  const Selection& selection = op.selection;
  int64_t last = 0;
  for (uint32_t i = 0; i <= selection.bags; ++i) {
    const int64_t offset = integer_at(*request.offsets, i);
    if (i == 0 && offset != 0)
      throw InvalidRequest(concat("the first offset is ", offset, ", not 0"));
    if (offset < last) {
      throw InvalidRequest(
          concat("offsets decrease at position ", i, ", from ", last, " to ", offset),
          {.position = i});
    }
    offsets[i] = last = offset;
  }
  if (last != selection.count) {
    throw InvalidRequest(concat("the last offset is ", last, ", not ", selection.count,
                                ", the number of ids; give one more offset than there are bags"));
  }
}

std::string format_key(int64_t key, bool is_unsigned) {
  return is_unsigned ? concat(static_cast<uint64_t>(key)) : concat(key);
}

void check_ids(const Op& op, const int64_t* ids) {
  if (op.table->keyed() || !op.needs_every_id()) return;
  RowsView rows = op.table->shape();
  // The ids are not yet slots, so their range is that of the whole table across all shards.
  rows.slots = op.table->settings().num_rows;
  const size_t at = first_invalid_id(ids, op.selection, rows);
  if (at == op.selection.count) return;
  const std::string id = format_key(ids[at], op.unsigned_ids);
  const size_t position = op.column.first_id + at;
  throw InvalidRequest(concat("id ", id, " at position ", position,
                              " is out of range: ids are 0 to ", rows.slots - 1),
                       {.reason = "ID_OUT_OF_RANGE", .position = position});
}

size_t first_invalid_value(const Op& op, const void* values, size_t count) {
  return first_out_of_range(values, op.dtype, count, op.value_limit());
}

void reject_value(const Op& op, const void* values, size_t at) {
  float value = 0;
  with_type(op.dtype, [&]<class T>(T) { value = widen(static_cast<const T*>(values)[at]); });
  const RowsView rows = op.table->shape();
  const std::string where = concat(" at position ", at / rows.dim, ", column ", at % rows.dim);
  const ErrorFields fields = out_of_range_at(at / rows.dim);
  if (std::isfinite(value)) {
    throw InvalidRequest(concat("value ", value, where, " is out of range for ",
                                name_of(rows.dtype), ", which ends at ", op.value_limit()),
                         fields);
  }
  throw InvalidRequest(concat("non-finite ", op.kind == OpKind::kPut ? "value" : "gradient", where,
                              std::isnan(value) ? " (NaN)" : " (inf, or out of range for float32)"),
                       fields);
}

size_t first_infinite(const void* values, DType dtype, size_t count) {
  return first_out_of_range(values, dtype, count, FLT_MAX);
}

void check_weights(const Op& op, const float* weights) {
  const size_t at = first_out_of_range(weights, DType::kFloat32, op.selection.count, FLT_MAX);
  if (at == op.selection.count) return;
  const size_t position = op.column.first_id + at;
  throw InvalidRequest(concat("non-finite weight at position ", position),
                       out_of_range_at(position));
}

}  // namespace hotrows
