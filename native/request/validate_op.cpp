#include "request/validate_op.h"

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

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  throw InvalidRequest(concat(parts...));
}

// Makes `data` point to the values if they were sent as a list, and sets the dtype to match.
void normalise_values(Tensor& tensor, const char* what) {
  const bool strings = !tensor.strings.empty();
  if (!tensor.data.empty() + !tensor.ints.empty() + !tensor.floats.empty() + strings > 1) {
    reject(what, " must use only one of data, ints, floats and strings");
  }
  if (tensor.dtype == DType::kInt8) reject(what, " cannot be int8, which is for tables alone");
  if (strings) {
    tensor.dtype = DType::kString;
  } else if (!tensor.ints.empty()) {
    tensor.data = std::as_bytes(std::span(tensor.ints));
    if (tensor.dtype != DType::kUInt64) tensor.dtype = DType::kInt64;
  } else if (!tensor.floats.empty()) {
    tensor.data = std::as_bytes(std::span(tensor.floats));
    tensor.dtype = DType::kFloat32;
  } else if (tensor.dtype == DType::kUnset && !tensor.data.empty()) {
    reject(what, " have data but no dtype");
  }
}

// Returns the product of the shape as a double, because it may not fit in 64 bits.
double declared_count(const Tensor& tensor, const char* what) {
  if (tensor.shape.size() > kMaxAxes) reject(what, " are over the limit of ", kMaxAxes, " axes");
  double declared = 1;
  for (int64_t extent : tensor.shape) {
    if (extent < 0) reject(what, " have a negative shape, ", format_shape(tensor.shape));
    declared = std::min(declared * extent, 1e100);
  }
  return declared;
}

// Checks the shape against the size of the data, and returns the number of values. A tensor without
// a shape is taken to be flat.
size_t resolve_shape(Tensor& tensor, const char* what) {
  const size_t width = size_of(tensor.dtype), count = tensor.data.size() / width;
  if (tensor.shape.empty() && tensor.data.size() % width) {
    reject(what, " of dtype ", name_of(tensor.dtype), " take ", width,
           " bytes each, but the length of their data is ", tensor.data.size());
  }
  if (tensor.shape.empty() && !tensor.scalar) tensor.shape = {static_cast<int64_t>(count)};
  const double declared = declared_count(tensor, what);
  if (declared * width != static_cast<double>(tensor.data.size())) {
    reject(what, " of shape ", format_shape(tensor.shape), " and dtype ", name_of(tensor.dtype),
           " need ", declared * width, " bytes, but the length of their data is ",
           tensor.data.size());
  }
  return count;
}

size_t normalise_numbers(Tensor& tensor, const char* what, bool floats) {
  normalise_values(tensor, what);
  if (tensor.dtype == DType::kUnset) tensor.dtype = floats ? DType::kFloat32 : DType::kInt64;
  if (is_float(tensor.dtype) != floats || tensor.dtype >= DType::kString) {
    reject(what, " must be ", floats ? "floats" : "integers", ", not ", name_of(tensor.dtype));
  }
  return resolve_shape(tensor, what);
}

// Returns the number of ids, which `check_table_suits` has compared with the table's key type.
size_t normalise_ids(Tensor& ids, bool string_keys) {
  if (!string_keys) {
    if (ids.dtype == DType::kString && ids.data.empty()) ids.dtype = DType::kInt64;
    return normalise_numbers(ids, "ids", false);
  }
  normalise_values(ids, "ids");
  ids.on_device = false;
  const size_t count = ids.strings.size();
  if (ids.shape.empty()) ids.shape = {static_cast<int64_t>(count)};
  if (declared_count(ids, "ids") != static_cast<double>(count)) {
    reject("ids have shape ", format_shape(ids.shape), ", but there are ", count, " strings");
  }
  return count;
}

uint32_t within_id_limit(uint64_t count, const char* what) {
  if (count > kMaxIds) reject(count, " ", what, " are over the limit of ", kMaxIds);
  return count;
}

void check_padding(const OpRequest& request, Selection& selection) {
  selection.has_padding = request.padding_id || request.padding_key;
  selection.padding = request.padding_id.value_or(-1);
  if (request.padding_key) hash_of_key(*request.padding_key, std::nullopt);
}

// Checks the shapes that give the batch size of a Features op.
void check_batch(OpRequest& request, Selection& selection) {
  if (request.offsets) reject("Features takes lengths, not offsets");
  const std::vector<int64_t>* shape = &request.ids->shape;
  if (request.lengths) {
    within_id_limit(normalise_numbers(*request.lengths, "lengths", false), "bags");
    if (shape->size() != 1) reject("with lengths, ids must be flat, not ", format_shape(*shape));
    shape = &request.lengths->shape;
  }
  const int64_t tables = request.tables().size();
  if (shape->size() != 2 || shape->front() != tables) {
    reject(request.lengths ? "lengths" : "without lengths, ids", " must have shape [", tables,
           ", batch], with a row for each table, not ", format_shape(*shape));
  }
  selection.bags = shape->back();
}

void check_bags(OpRequest& request, Selection& selection) {
  const std::vector<int64_t>& shape = request.ids->shape;
  if (request.lengths && request.offsets) reject("give lengths or offsets, not both");
  if (request.features) {
    check_batch(request, selection);
  } else if (auto& bounds = request.lengths ? request.lengths : request.offsets) {
    const char* what = request.lengths ? "lengths" : "offsets";
    const size_t count = normalise_numbers(*bounds, what, false);
    if (request.offsets && bounds->on_device) reject("offsets must be in host memory");
    if (bounds->shape.size() != 1) reject(what, " must be flat, not ", format_shape(bounds->shape));
    if (shape.size() != 1) reject("with ", what, ", ids must be flat, not ", format_shape(shape));
    if (request.offsets && count == 0) reject("no offsets: give one more than there are bags");
    selection.bags = within_id_limit(request.lengths ? count : count - 1, "bags");
  } else if (shape.size() == 2) {
    selection.bags = within_id_limit(shape[0], "bags");
    selection.bag_size = within_id_limit(shape[1], "ids a bag");
  } else {
    reject("ids of shape ", format_shape(shape),
           " do not say where bags end; give lengths or offsets, or 2-D ids with a bag a row");
  }
  if (request.lengths && request.lengths->on_device && size_of(request.lengths->dtype) != 8) {
    reject("lengths on a GPU must be 64-bit");
  }
  if (request.weights) {
    if (request.mode != PoolingMode::kSum) reject("weights need mode 'sum'");
    const size_t count = normalise_numbers(*request.weights, "weights", true);
    if (request.weights->dtype != DType::kFloat32) reject("weights must be float32");
    if (count != selection.count ||
        (request.weights->shape.size() != 1 && request.weights->shape != shape)) {
      reject("weights have shape ", format_shape(request.weights->shape), ", but ids have shape ",
             format_shape(shape), "; give one weight for each id");
    }
  }
  selection.mode = request.mode;
}

void check_written_values(OpRequest& request, Op& op) {
  const bool update = op.kind == OpKind::kUpdate;
  const char* what = update ? "gradients" : "rows";
  if (!request.values) request.values.emplace();
  Tensor& values = *request.values;
  const bool shaped = !values.shape.empty();
  const size_t count = normalise_numbers(values, what, true);
  // A matrix would not show whether a Features op's gradients are ordered by sample or by table.
  const int64_t matrix_shape[] = {op.selection.bags, op.table->shape().dim};
  const bool is_matrix = !request.features && std::ranges::equal(values.shape, matrix_shape);
  const bool any_shape = !shaped || count == 0;
  if (count != op.elements() * op.column.count ||
      !(any_shape || values.shape == op.shape || is_matrix)) {
    reject(what, " have shape ", format_shape(values.shape), ", but need shape ",
           format_shape(op.shape), ": a row of dim ", op.table->shape().dim, " for each ",
           request.features ? "sample and table"
           : request.pooled ? "bag"
                            : "id");
  }
  if (update && values.dtype != DType::kFloat32) reject("gradients must be float32");
  if (update && request.mode == PoolingMode::kMax) {
    reject("mode 'max' has no backward pass; train with 'sum' or 'mean'");
  }
  if (request.lr && !(*request.lr >= 0 && *request.lr <= FLT_MAX)) {
    reject("lr must be finite and at least 0, not ", *request.lr);
  }
  op.dtype = values.dtype;
  op.values_on_device = values.on_device;
}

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

void check_table_suits(const OpRequest& request, const Table& table) {
  const bool string_keys = table.settings().string_keys;
  if (const auto& ids = request.ids) {
    const bool numbers = !ids->data.empty() || !ids->ints.empty() || !ids->floats.empty();
    // An empty list has no type, so it is accepted for any table.
    if (!string_keys && !numbers && !ids->strings.empty()) {
      reject("ids must be integers, not strings; for those, create a table with key_type='string'");
    }
    if (string_keys && numbers && ids->strings.empty()) {
      reject("its key_type is 'string', so ids must be strings, not numbers");
    }
  }
  if (string_keys ? request.padding_id.has_value() : request.padding_key.has_value()) {
    reject("the padding id must be ", string_keys ? "a string" : "an integer", ", as its keys are");
  }
  if (request.kind == OpKind::kUpdate && table.shape().dtype == DType::kInt8) {
    reject(
        "an int8 table cannot be updated, since most steps are smaller than the gap between two "
        "of its values; train a float table, and put its rows in this one");
  }
}

Op validate_shapes(OpRequest& request, std::shared_ptr<Table> table) {
  Op op;
  op.kind = request.kind;
  op.table = std::move(table);
  if (!request.ids) reject("ids are required, even if there are none");
  check_table_suits(request, *op.table);
  const bool string_keys = op.table->settings().string_keys;
  Selection& selection = op.selection;
  selection.count = selection.bags =
      within_id_limit(normalise_ids(*request.ids, string_keys), "ids");
  op.unsigned_ids = request.ids->dtype == DType::kUInt64;
  op.ids_on_device = request.ids->on_device;
  if (op.ids_on_device && size_of(request.ids->dtype) != 8) reject("ids on a GPU must be 64-bit");
  op.missing = request.missing;

  if (request.pooled) check_bags(request, selection);
  check_padding(request, selection);
  op.weights_on_device = request.weights && request.weights->on_device;
  selection.may_skip = op.missing == Missing::kSkip || selection.has_padding;
  op.shape.reserve(request.ids->shape.size() + 2);
  if (request.pooled) {
    op.shape = {selection.bags};
  } else {
    op.shape = request.ids->shape;
  }
  if (request.features) {
    op.shape.push_back(op.column.count = request.tables().size());
    // A lookup gives the same rows as bags of one id do, and is faster.
    if (op.reads() && !request.lengths && !request.weights) op.kind = OpKind::kLookup;
  }
  op.shape.push_back(op.table->shape().dim);
  // An empty array's other axes can be arbitrarily long, and no array library could represent such
  // a result.
  double extent = 1;
  for (int64_t axis : op.shape) extent *= std::max<int64_t>(axis, 1);
  if (extent > 0x1p56) reject("the shape ", format_shape(op.shape), " is too large");

  if (op.kind == OpKind::kPut || op.kind == OpKind::kUpdate) {
    check_written_values(request, op);
  } else if (op.kind == OpKind::kDelete) {
    if (!op.table->keyed()) {
      reject(
          "a dense table always has all its rows; to delete keys, create a table without "
          "num_rows");
    }
  } else if (request.dtype != DType::kUnset) {
    if (!is_float(request.dtype)) reject("rows cannot be read as ", name_of(request.dtype));
    op.dtype = request.dtype;
  }
  return op;
}

void check_array(Tensor& tensor, const char* what) {
  const DType declared = tensor.dtype;
  normalise_values(tensor, what);
  if (declared != DType::kUnset && declared != tensor.dtype) {
    reject(what, " are a list of ", name_of(tensor.dtype), ", not of ", name_of(declared),
           "; send those as data");
  }
  if (tensor.dtype == DType::kUnset) tensor.dtype = DType::kFloat32;
  if (tensor.dtype == DType::kString) reject(what, " must be numbers, not strings");
  if (tensor.scalar && !tensor.shape.empty()) reject(what, " cannot be a scalar and have a shape");
  resolve_shape(tensor, what);
}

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
  reject("lengths add up to ", std::fixed, std::setprecision(0), sum, ", but there are ", ids,
         " ids");
}

void copy_offsets(const OpRequest& request, const Op& op, uint32_t* offsets) {
  if (request.lengths) return offsets_from_lengths(*request.lengths, op, offsets);
  const Selection& selection = op.selection;
  int64_t last = 0;
  for (uint32_t i = 0; i <= selection.bags; ++i) {
    const int64_t offset = integer_at(*request.offsets, i);
    if (i == 0 && offset != 0) reject("the first offset is ", offset, ", not 0");
    if (offset < last) {
      throw InvalidRequest(
          concat("offsets decrease at position ", i, ", from ", last, " to ", offset),
          {.position = i});
    }
    offsets[i] = last = offset;
  }
  if (last != selection.count) {
    reject("the last offset is ", last, ", not ", selection.count,
           ", the number of ids; give one more offset than there are bags");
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
