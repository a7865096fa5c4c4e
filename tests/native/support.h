// This file has helpers that create tables and build serialised requests for the native tests.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "calls/scheduler.h"
#include "lanes/frames.h"
#include "wire/fields.h"
#include "wire/request_parser.h"

namespace hotrows::testing {

using namespace field;

inline constexpr int kUnknownField = 15;  // No request has this field, so parsers skip it.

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

// Returns a ReadRequest that pools all the ids as one bag.
inline std::string one_bag_request(const std::string& table, const std::vector<int64_t>& ids) {
  return message([&](protobuf::Writer& out) {
    out.message(kOps, [&] {
      out.message(kReadOpPool, [&] {
        out.string(kOpTable, table);
        out.message(kOpIds, [&] {
          out.varint(kTensorDtype, static_cast<int>(DType::kInt64));
          for (const size_t extent : {size_t{1}, ids.size()}) out.varint(kTensorShape, extent);
          out.bytes(kTensorData, ids.data(), ids.size() * sizeof ids[0]);
        });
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

// Returns a message with one field of bytes.
inline std::string wrap(int number, const std::string& inner) {
  return message([&](protobuf::Writer& out) { out.string(number, inner); });
}

// Stands in for the server's Python. It parses a dense task's request, and replies with its bytes.
inline void echo(Scheduler& scheduler, Task& task) {
  task.failure = failure_of([&] {
    const size_t limit = scheduler.engine().limits().max_message_bytes;
    if (task.method == Method::kCompute) parse_compute(task.body, limit);
    if (task.method == Method::kRunModel) parse_run(task.body, limit);
    task.set_reply([&](protobuf::Writer& out) { out.raw(task.body.data(), task.body.size()); });
  });
  scheduler.dense().finish(task);
}

inline const auto kWriteDenial = std::make_shared<const Failure>(Failure{"Denied", "no writes"});

inline lanes::RequestHeader header_for(Method method, const std::string& body, uint64_t client = 1,
                                       uint8_t parts = 1, uint64_t transfer = 0) {
  return {static_cast<uint32_t>(body.size()), method, 0, parts, 0, client, 600, transfer};
}

// Returns what one lane carries of a request: a header, and its part of the body.
inline std::string frame(lanes::RequestHeader header, const std::string& body, uint8_t part = 0) {
  header.part = part;
  const auto [first, last] = lanes::range_of_part(body.size(), part, header.parts);
  return std::string(reinterpret_cast<const char*>(&header), sizeof header) +
         body.substr(first, last - first);
}

inline std::string frame(Method method, const std::string& body) {
  return frame(header_for(method, body), body);
}

}  // namespace hotrows::testing
