// This file binds nearest-neighbour search for in-process arrays.
#include <pybind11/numpy.h>

#include "bindings/checkpoints.h"
#include "search/search.h"

namespace hotrows::bindings {
namespace {

py::object keys_of(const Neighbours& found) {
  const std::array shape = {found.queries, found.k};
  if (found.key_dtype == DType::kInt64) return py::array_t<int64_t>(shape, found.keys.data());
  if (found.key_dtype == DType::kUInt64) {
    return py::array_t<uint64_t>(shape, reinterpret_cast<const uint64_t*>(found.keys.data()));
  }
  py::list strings;
  for (size_t i = 0; i < found.texts.size(); ++i) strings.append(py::str(found.texts[i]));
  return strings;
}

// Runs an in-process search. The first plan only carries arrays: its bags of ids are the keys to
// exclude, and its values are the queries, if any. An optional second plan is the read op that
// supplies the queries. Returns the keys (a flat list if they are strings), the scores, the counts
// and the version.
py::tuple search_arrays(Engine& engine, const std::vector<py::tuple>& plans, int64_t k, int metric,
                        double timeout) {
  Request reads = request_of(plans, false);
  OpRequest arrays = std::move(reads.ops.at(0));
  reads.ops.erase(reads.ops.begin());
  const SearchRequest request{.table = std::move(arrays.table),
                              .queries = std::move(arrays.values),
                              .reads = std::move(reads),
                              .k = k,
                              .metric = static_cast<Metric>(metric),
                              .exclude = std::move(arrays.ids),
                              .exclude_lengths = std::move(arrays.lengths)};
  const auto deadline = deadline_after(timeout);
  const Neighbours found = until_interrupted(
      [&](const Checkpoint& checkpoint) { return search(engine, request, deadline, checkpoint); });
  return py::make_tuple(keys_of(found),
                        py::array_t<float>(std::array{found.queries, found.k}, found.scores.data()),
                        py::array_t<int64_t>(found.queries, found.counts.data()), found.version);
}

}  // namespace

void bind_search(EngineClass& engine) { engine.def("search", search_arrays); }

}  // namespace hotrows::bindings
