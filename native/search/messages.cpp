#include "search/messages.h"

#include "wire/messages.h"
#include "wire/request_parser.h"

namespace hotrows {
namespace {

template <class T>
Output output_of(DType dtype, std::span<const int64_t> shape, const std::vector<T>& values) {
  return {dtype, shape, values.data(), values.size() * sizeof(T)};
}

}  // namespace

SearchRequest parse_search(protobuf::Bytes message, size_t max_bytes) {
  SearchRequest request;
  RequestParser parser(max_bytes, false);
  for (protobuf::Reader in(message); in.next();) {
    switch (in.field()) {
      case 1:
        request.table = in.string();
        break;
      case 2: {
        if (request.queries || !request.reads.ops.empty()) {
          protobuf::malformed("it holds its queries twice");
        }
        Input queries = parser.input(in.bytes(), request.reads);
        if (std::holds_alternative<Stacked>(queries)) {
          throw InvalidRequest(
              "queries cannot be a stack, whose shape is (batch, ops, dim); give an array, a "
              "lookup or a pool");
        }
        if (Tensor* array = std::get_if<Tensor>(&queries)) request.queries = std::move(*array);
        break;
      }
      case 3:
        request.k = in.varint();
        break;
      case 4:
        request.metric = read_enum(in, Metric::kL2, "metric");
        break;
      case 5:
        parser.tensor(in.bytes(), request.exclude);
        break;
      case 6:
        parser.tensor(in.bytes(), request.exclude_lengths);
        break;
      case 7:
        request.stamp = in.fixed64();
        break;
      default:
        in.skip();
    }
  }
  return request;
}

void write_neighbours(const Neighbours& found, protobuf::Writer& out) {
  const int64_t shape[] = {found.queries, found.k};
  out.fixed64(1, found.version);
  if (found.key_dtype == DType::kString) {
    out.message(2, [&] {
      out.varint(1, static_cast<uint64_t>(DType::kString));
      for (int64_t extent : shape) out.varint(2, extent);
      for (size_t i = 0; i < found.texts.size(); ++i) {
        out.bytes(kStringsField, found.texts[i].data(), found.texts[i].size());
      }
    });
  } else {
    write_tensor(2, output_of(found.key_dtype, shape, found.keys), out);
  }
  write_tensor(3, output_of(DType::kFloat32, shape, found.scores), out);
  write_tensor(4, output_of(DType::kInt64, {shape, 1}, found.counts), out);
}

}  // namespace hotrows
