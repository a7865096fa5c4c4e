// This file validates a search request and prepares the lists of keys that its queries exclude.
#include <cmath>
#include <utility>

#include "base/errors.h"
#include "base/format.h"
#include "request/validate.h"
#include "request/validate_shapes.h"
#include "request/validate_values.h"
#include "search/search.h"

namespace hotrows {
namespace {

// Kernels divide a table into tiles and number the tiles with 32 bits, which limits its size.
constexpr uint64_t kMaxRowsSearched = uint64_t{1} << 36;
constexpr int kMaxWorkBits = 48;  // A search's work is its queries times the table's values.

[[noreturn]] void reject_search_size(const char* what, double bytes, size_t limit) {
  throw InvalidRequest(concat("the ", what, " ", format_bytes(bytes), ", over the limit of ",
                              format_bytes(limit),
                              "; send fewer queries at a time, or raise the server's "
                              "--max-message-mib"));
}

void check_work(size_t queries, const Table& table) {
  const uint64_t rows = table.counts().size;
  if (double(queries) * rows * table.shape().dim <= std::ldexp(1.0, kMaxWorkBits)) return;
  throw InvalidRequest(
      concat("the search's work is ", queries, " queries times ", rows, " rows times a dim of ",
             table.shape().dim, ", which is over the limit of 2^", kMaxWorkBits),
      {.advice = "send fewer queries at a time"});
}

size_t bytes_sent(const std::optional<Tensor>& tensor) {
  if (!tensor || tensor->on_device) return 0;
  size_t bytes = tensor->data.size();
  for (std::string_view string : tensor->strings) bytes += sizeof(int64_t) + string.size();
  return bytes;
}

}  // namespace

Search::Search(Engine& engine, SearchRequest request, Clock::time_point deadline,
               const Checkpoint& checkpoint)
    : engine_(engine), request_(std::move(request)), callers_checkpoint_(checkpoint) {
  const size_t limit = engine.limits().max_message_bytes;
  Request& reads = request_.reads;
  const uint64_t client = reads.client;
  // A temporary op names the searched table, so that one atomic lookup finds both it and the table
  // that supplies the queries.
  reads.ops.emplace_back().table = request_.table;
  std::vector<std::shared_ptr<Table>> tables;
  try {
    tables = engine.executor().lease_tables(engine.catalog(), reads, leases_);
  } catch (NotFound& error) {
    if (error.fields.op == reads.ops.size() - 1) error.fields.op.reset();
    throw;
  }
  reads.ops.pop_back();
  table_ = std::move(tables.back());
  tables.pop_back();
  check_stamp(*table_, request_.stamp);
  ranking_ = {request_.metric, table_->settings().unsigned_keys};

  reads.rows_on_device = true;
  job_ = validate(std::move(reads),
                  {std::move(tables), nullptr, engine.backend(), engine.staging(), limit});
  job_->searched = table_;
  job_->deadline = deadline;
  try {
    if (request_.k < 1 || request_.k > kMaxNeighbours) {
      throw InvalidRequest(concat("k must be from 1 to ", kMaxNeighbours, ", not ", request_.k));
    }
    if (table_->shape().slots > kMaxRowsSearched) {
      throw InvalidRequest(concat("a search covers at most ", kMaxRowsSearched, " rows"));
    }
    check_queries();
    check_work(query_count_, *table_);
    const size_t excluded = check_exclusions();
    const double sent = job_->input_bytes + bytes_sent(request_.queries) +
                        std::max(bytes_sent(request_.exclude), excluded * sizeof(int64_t));
    const double returned =
        query_count_ * (request_.k * double{sizeof(int64_t) + sizeof(float)} + sizeof(int64_t));
    if (sent > limit) reject_search_size("request takes", sent, limit);
    if (returned > limit) reject_search_size("reply takes", returned, limit);
    if (!job_->ops.empty() && job_->ops[0].bytes() > limit) {
      reject_search_size("queries take", job_->ops[0].bytes(), limit);
    }
    job_->queue_slot = engine.admission().acquire(client, sent + returned);
    if (excluded) copy_exclusions();
  } catch (InvalidRequest& error) {
    error.prefix(concat("table ", quote(table_->name()), ": "));
    error.fields.table = table_->name();
    throw;
  }
}

void Search::check_queries() {
  std::vector<int64_t> shape;
  const int64_t dim = table_->shape().dim;
  if (auto& array = request_.queries) {
    check_array(*array, "queries");
    if (!is_float(array->dtype)) {
      throw InvalidRequest(concat("queries must be floats, not ", name_of(array->dtype)));
    }
    shape = array->shape;
    dtype_ = array->dtype;
    queries_ = array->data.data();
    queries_on_device_ = array->on_device;
  } else if (!job_->ops.empty()) {
    shape = job_->ops[0].shape;
    dtype_ = job_->ops[0].dtype;
  } else {
    throw InvalidRequest("queries are required: an array, a lookup or a pool");
  }
  if (shape.empty() || shape.size() > 2 || shape.back() != dim) {
    throw InvalidRequest(concat("queries have shape ", format_shape(shape), ", but its dim is ",
                                dim, ", so they need shape [queries, ", dim, "], or [", dim,
                                "] for one"));
  }
  query_count_ = shape.size() == 1 ? 1 : shape[0];
}

// Returns the total number of keys that the queries exclude.
size_t Search::check_exclusions() {
  auto& keys = request_.exclude;
  auto& lengths = request_.exclude_lengths;
  if (!keys && !lengths) return 0;
  if (keys && keys->shape.size() > 2) {
    throw InvalidRequest(concat("in exclude, the keys have shape ", format_shape(keys->shape),
                                "; give a flat list of keys for each query, or a 2-D array"));
  }
  // The exclusions are one bag of ids for each query, so they are validated as a pool op.
  OpRequest bags;
  bags.kind = OpKind::kPool;
  bags.pooled = lengths || keys->shape.size() > 1;
  bags.ids = keys ? std::move(*keys) : Tensor{};
  bags.lengths = std::move(lengths);
  try {
    const Op op = validate_shapes(bags, table_);
    const Selection& selection = op.selection;
    const size_t lists = bags.pooled ? selection.bags : selection.count ? 1 : query_count_;
    if (lists != query_count_) {
      throw InvalidRequest(
          concat("there ", lists == 1 ? "is 1 list" : concat("are ", lists, " lists"),
                 " of keys for ", query_count_, query_count_ == 1 ? " query" : " queries",
                 "; give one list for each query"));
    }
    if (bags.ids->on_device || (bags.lengths && bags.lengths->on_device))
      throw InvalidRequest("keys and their lengths must be in host memory");
    if (bags.lengths) {
      offsets_.resize(lists + 1);
      copy_offsets(bags, op, offsets_.data());
    }
    if (!selection.count) offsets_.clear();
    keys = std::move(bags.ids);
    return selection.count;
  } catch (InvalidRequest& error) {
    error.prefix("in exclude, ");
    throw;
  }
}

void Search::copy_exclusions() {
  const Tensor& keys = *request_.exclude;
  const size_t strings = keys.strings.size();
  excluded_.resize(strings ? strings : keys.data.size() / size_of(keys.dtype));
  copy_integers(keys, excluded_.data());
  for (size_t i = 0; i < strings; ++i) excluded_[i] = hash_of_key(keys.strings[i], i);
  if (const Shard id_mapping = table_->id_mapping(); id_mapping.is_one_of_several()) {
    for (int64_t& id : excluded_) id = id_mapping.slot_of(id);
  }
  if (offsets_.empty()) {
    for (size_t i = 0; i <= query_count_; ++i)
      offsets_.push_back(i * (excluded_.size() / query_count_));
  }
}

void Search::sort_exclusions() {
  if (table_->settings().string_keys) {
    StringList texts;
    texts.add_all(request_.exclude->strings);
    const auto hashes = std::exchange(excluded_, std::vector(texts.size(), KeyDictionary::kAbsent));
    table_->dictionary().find(texts, hashes.data(), excluded_.data());
  }
  for (size_t i = 0; i < query_count_; ++i) {
    std::sort(excluded_.begin() + offsets_[i], excluded_.begin() + offsets_[i + 1]);
    max_excluded_ = std::max<size_t>(max_excluded_, offsets_[i + 1] - offsets_[i]);
  }
}

}  // namespace hotrows
