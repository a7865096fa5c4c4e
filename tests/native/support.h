// This file has helpers that create tables and build serialised requests for the native tests.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "engine/engine.h"
#include "lanes/frames.h"
#include "search/search.h"
#include "wire/fields.h"
#include "wire/request_parser.h"

namespace hotrows::testing {

using namespace field;

inline void require(bool condition, const char* what) {
  if (condition) return;
  fprintf(stderr, "FAILED: %s\n", what);
  abort();
}

inline void add_table(Engine& engine, const std::string& name, const TableSettings& settings) {
  TableChanges changes{{name, std::make_shared<Table>(engine.backend(), name, settings)}};
  engine.executor().switch_tables(engine.catalog(), changes, 0);
}

// Returns the serialised message that `write` produces.
template <class Write>
std::string message(Write write) {
  std::string bytes(protobuf::encoded_size(write), 0);
  protobuf::Writer out(reinterpret_cast<std::byte*>(bytes.data()));
  write(out);
  return bytes;
}

// Returns a ReadRequest or a WriteRequest with one op. `op` is its field number in ReadOp or
// WriteOp.
template <class Ids = std::vector<int64_t>>
std::string request(int op, const std::string& table, const Ids& ids,
                    const std::vector<float>& values = {}, size_t alignment = 8) {
  return message([&](protobuf::Writer& out) {
    const auto tensor = [&](int number, DType dtype, const auto& data) {
      out.message(number, [&] {
        out.varint(kTensorDtype, static_cast<int>(dtype));
        out.pad(kTensorPadding, alignment);
        out.bytes(kTensorData, data.data(), data.size() * sizeof data[0]);
      });
    };
    out.message(kOps, [&] {
      out.message(op, [&] {
        out.string(kOpTable, table);
        if constexpr (std::is_same_v<Ids, std::vector<std::string>>) {
          out.message(kOpIds, [&] {
            for (const std::string& id : ids) out.string(kTensorStrings, id);
          });
        } else {
          tensor(kOpIds, DType::kInt64, ids);
        }
        if (!values.empty()) tensor(kOpValues, DType::kFloat32, values);
      });
    });
  });
}

// Returns a SearchRequest whose queries are a lookup in the searched table.
inline std::string search_request(const std::string& table, const std::vector<int64_t>& ids, int k,
                                  Metric metric) {
  std::string queries = request(kReadOpLookup, table, ids);
  // Changing the tag turns the ReadOp into the `queries` field, because an Input has a ReadOp's
  // fields.
  queries[0] = kSearchRequestQueries << 3 | int(protobuf::Type::kBytes);
  return queries + message([&](protobuf::Writer& out) {
           out.string(kSearchRequestTable, table);
           out.varint(kSearchRequestK, k);
           out.varint(kSearchRequestMetric, static_cast<int>(metric));
         });
}

inline Neighbours search(Engine& engine, const std::string& message) {
  const size_t limit = engine.limits().max_message_bytes;
  return search(engine, parse_search(std::as_bytes(std::span(message)), limit),
                Clock::time_point::max(), [] { return false; });
}

inline std::string frame(lanes::RequestKind kind, const std::string& body, uint64_t client = 1,
                         double timeout = 60) {
  const lanes::RequestHeader header{static_cast<uint32_t>(body.size()), kind, {}, client, timeout};
  return std::string(reinterpret_cast<const char*>(&header), sizeof header) + body;
}

}  // namespace hotrows::testing
