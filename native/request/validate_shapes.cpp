#include "request/validate_shapes.h"

#include <algorithm>

#include "base/errors.h"
#include "base/format.h"
#include "request/validate_values.h"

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

}  // namespace hotrows
