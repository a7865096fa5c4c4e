#include "search/search.h"

#include "base/errors.h"
#include "base/format.h"
#include "request/validate_values.h"
#include "wire/fields.h"
#include "wire/reply_writer.h"

namespace hotrows {
namespace {

// A sweep of a table with string keys asks for this many extra hits, so that it usually sees all
// rows that tie with the kth hit.
constexpr uint32_t kExtraHits = 16;
// These limit the cache of resolved ties: its entries, and the strings in all of them.
constexpr size_t kMaxResolvedTies = 256, kMaxResolvedStrings = size_t{1} << 20;

template <class T>
Output output_of(DType dtype, std::span<const int64_t> shape, const std::vector<T>& values) {
  return {dtype, shape, values.data(), values.size() * sizeof(T)};
}

// A `SearchGuard` lets writes continue when the search ends, even if it ends with an error.
struct SearchGuard {
  Executor& executor;
  Job& job;

  ~SearchGuard() { executor.end_search(job); }
};

}  // namespace

Neighbours search(Engine& engine, const SearchRequest& request, Clock::time_point deadline,
                  const Checkpoint& checkpoint) {
  while (true) {
    try {
      return Search(engine, request, deadline, checkpoint).run();
    } catch (const Stale&) {  // The next attempt looks the tables up again.
    }
  }
}

void write_neighbours(const Neighbours& result, protobuf::Writer& out) {
  const int64_t shape[] = {result.queries, result.k};
  out.fixed64(field::kReplyVersion, result.version);
  if (result.key_dtype == DType::kString) {
    out.message(field::kSearchReplyKeys, [&] {
      out.varint(field::kTensorDtype, static_cast<uint64_t>(DType::kString));
      for (int64_t extent : shape) out.varint(field::kTensorShape, extent);
      for (size_t i = 0; i < result.texts.size(); ++i) {
        out.string(field::kTensorStrings, result.texts[i]);
      }
    });
  } else {
    write_tensor(field::kSearchReplyKeys, output_of(result.key_dtype, shape, result.keys), out);
  }
  write_tensor(field::kSearchReplyScores, output_of(DType::kFloat32, shape, result.scores), out);
  write_tensor(field::kSearchReplyCounts, output_of(DType::kInt64, {shape, 1}, result.counts), out);
}

Neighbours Search::run() {
  Neighbours result;
  const TableSettings& settings = table_->settings();
  result.queries = query_count_;
  result.k = request_.k;
  result.key_dtype = settings.string_keys     ? DType::kString
                     : settings.unsigned_keys ? DType::kUInt64
                                              : DType::kInt64;
  result.keys.reserve(settings.string_keys ? 0 : query_count_ * result.k);
  result.scores.reserve(query_count_ * result.k);
  result.counts.reserve(query_count_);

  const SearchGuard guard{engine_.executor(), *job_};
  const Memory rows = read_queries();
  result.version = job_->version;
  // The keys of excluded strings are stable only once writes are held back.
  if (!offsets_.empty()) sort_exclusions();
  // The table that supplied the queries is released, so that dropping it does not restart the
  // search.
  job_->groups.clear();
  job_->ops.clear();
  leases_.erase(leases_.begin(), leases_.end() - 1);
  for (size_t first = 0; first < query_count_; first += Sweep::kMaxQueries) {
    const uint32_t count = std::min<size_t>(query_count_ - first, Sweep::kMaxQueries);
    if (settings.string_keys) {
      search_strings(first, count, result);
      continue;
    }
    sweep(first, count, result.k, whole_table());
    for (size_t i = 0; i < count; ++i) add_hits({hits_ + i * result.k, hit_counts_[i]}, result);
  }
  result.queue_slot = std::move(job_->queue_slot);
  return result;
}

// Throws Timeout if the search is past its deadline, and Stale if a table was replaced.
void Search::throw_if_stopped() const {
  callers_checkpoint_();
  if (Clock::now() >= job_->deadline) {
    throw Timeout(concat("the search of table ", quote(table_->name()),
                         " was stopped at its deadline; allow a longer timeout, or send fewer "
                         "queries at a time"),
                  {.table = table_->name()});
  }
  if (job_->stale()) throw Stale();
}

// Runs the job, which holds back writes even if it has no op. Returns the memory that holds the
// queries if they were read from a table.
Memory Search::read_queries() {
  if (job_->ops.empty()) {
    engine_.run(*job_, {}, checkpoint_);
    return nullptr;
  }
  const Op& op = job_->ops[0];
  const auto lay_out = [&](BumpAllocator& block) {
    return Destination{block.take<std::byte>(op.bytes() + 1),
                       op.reports_found ? block.take<uint8_t>(op.selection.count) : nullptr};
  };
  BumpAllocator sizes;
  lay_out(sizes);
  Memory memory = engine_.searchers(/*short_sweep=*/true).take(checkpoint_)->borrow(sizes.used());
  BumpAllocator block(memory.get());
  const Destination destination = lay_out(block);
  engine_.run(*job_, {&destination, 1}, checkpoint_);
  queries_ = memory.get();
  queries_on_device_ = true;
  return memory;
}

ScanRange Search::whole_table() const {
  const RowsView rows = table_->rows();
  if (!table_->keyed()) return {rows, nullptr, 0, rows.slots};
  const IndexView& index = table_->index();
  return {rows, index.cells, 0, table_->counts().size ? index.cell_count : 0};
}

void Search::sweep(size_t first, uint32_t count, uint32_t k, const ScanRange& range,
                   bool excludes) {
  throw_if_stopped();
  const size_t query_bytes = size_t{range.rows.dim} * size_of(dtype_);
  const size_t excluded =
      !excludes || offsets_.empty() ? 0 : offsets_[first + count] - offsets_[first];
  Sweep sweep{
      range,   table_->on_host(), ranking_,   queries_ + first * query_bytes, dtype_, count, k, {},
      nullptr, nullptr,           checkpoint_};
  std::byte* queries = nullptr;
  int64_t* keys = nullptr;
  uint32_t* offsets = nullptr;
  const auto lay_out = [&](BumpAllocator block) {
    sweep.hits = block.take<Hit>(count * k);
    sweep.counts = block.take<uint32_t>(count);
    queries = block.take<std::byte>(queries_on_device_ ? 0 : count * query_bytes);
    offsets = block.take<uint32_t>(count + 1);
    keys = block.take<int64_t>(excluded);
    return block.used();
  };
  staging_.reset();
  staging_ = engine_.staging().take(lay_out(BumpAllocator()));
  lay_out(BumpAllocator(staging_.get()));
  if (!queries_on_device_) sweep.queries = memcpy(queries, sweep.queries, count * query_bytes);
  if (excluded) {
    std::copy_n(&excluded_[offsets_[first]], excluded, keys);
    for (uint32_t i = 0; i <= count; ++i) offsets[i] = offsets_[first + i] - offsets_[first];
    sweep.exclusions = {keys, offsets};
  }
  // A row is read once for about every eight queries.
  const double work =
      double(range.last - range.first) * table_->work_per_id(false) * ((count + 7) / 8);
  const DeviceCosts costs = engine_.backend().costs();
  const bool is_short = work * (1 + table_->on_host() * costs.bus_byte) <= costs.slice_bytes / 4;
  if (const auto bad = engine_.searchers(is_short).take(checkpoint_)->sweep(sweep)) {
    throw InvalidRequest(
        concat("table ", quote(table_->name()), ": query ", first + *bad,
               " is not finite: it holds NaN, inf or a value out of range for "
               "float32"),
        {.reason = "VALUE_OUT_OF_RANGE", .table = table_->name(), .position = first + *bad});
  }
  hits_ = sweep.hits;
  hit_counts_ = sweep.counts;
}

// Appends one query's hits to the result, padded to k entries.
void Search::add_hits(std::span<const Hit> hits, Neighbours& result) const {
  const bool strings = result.key_dtype == DType::kString;
  for (const Hit& hit : hits) {
    if (ranking_.overflowed(hit.score_bits)) reject_overflow(result.counts.size(), hit);
    result.scores.push_back(ranking_.score(hit.score_bits));
    if (!strings) result.keys.push_back(table_->id_mapping().id_at(ranking_.key(hit.tie_break)));
  }
  const size_t padding = result.k - hits.size();
  const float worst = ranking_.metric == Metric::kL2 ? INFINITY : -INFINITY;
  result.scores.insert(result.scores.end(), padding, worst);
  if (!strings) result.keys.insert(result.keys.end(), padding, -1);
  result.counts.push_back(hits.size());
}

void Search::reject_overflow(size_t query, const Hit& hit) const {
  const TableSettings& settings = table_->settings();
  const int64_t key = table_->id_mapping().id_at(ranking_.key(hit.tie_break));
  const std::string shown = settings.string_keys ? quote(KeyDictionary::text_of(key))
                                                 : format_key(key, settings.unsigned_keys);
  throw InvalidRequest(concat("table ", quote(table_->name()), ": the score of key ", shown,
                              " for query ", query, " overflows float32"),
                       {.reason = "VALUE_OUT_OF_RANGE",
                        .advice = "scale that row or the query down, or exclude the key",
                        .table = table_->name(),
                        .position = query});
}

// Searches a table with string keys. Ties are ordered by string, which the host must do because the
// device does not have the strings.
void Search::search_strings(size_t first, uint32_t count, Neighbours& result) {
  const uint32_t k = result.k;
  std::vector<std::vector<Hit>> lists(count);
  // These are the queries for which more rows may tie with the kth hit than the sweep returned.
  std::vector<uint32_t> unresolved;
  const auto sweep_queries = [&](uint32_t from, uint32_t to, uint32_t max_hits) {
    sweep(first + from, to - from, max_hits, whole_table());
    unresolved.clear();
    for (uint32_t i = from; i < to; ++i) {
      const std::span hits(hits_ + (i - from) * max_hits, hit_counts_[i - from]);
      lists[i].assign(hits.begin(), hits.end());
      if (hits.size() == max_hits && hits.back().score_bits == hits[k - 1].score_bits)
        unresolved.push_back(i);
    }
  };
  const uint32_t max_hits = std::min(k + kExtraHits, Sweep::kMaxHits);
  sweep_queries(0, count, max_hits);
  if (!unresolved.empty() && max_hits < Sweep::kMaxHits)
    sweep_queries(unresolved[0], unresolved.back() + 1, Sweep::kMaxHits);

  for (uint32_t i = 0; i < count; ++i) {
    const std::vector<Hit>& hits = lists[i];
    NamedHits named;
    if (!hits.empty()) {
      const uint32_t last = hits[std::min<size_t>(k, hits.size()) - 1].score_bits;
      const auto tied = std::ranges::equal_range(hits, last, std::greater(), &Hit::score_bits);
      const bool unseen = std::ranges::binary_search(unresolved, i);
      name_hits({hits.begin(), unseen ? tied.begin() : tied.end()}, named);
      if (unseen) add_first_tied(first + i, last, named);
    }
    add_strings(std::move(named), result);
  }
}

// Sorts one query's hits by score and then by string, and appends the first k to the result.
void Search::add_strings(NamedHits named, Neighbours& result) {
  const size_t k = result.k;
  std::ranges::sort(named, [](const auto& a, const auto& b) {
    return a.second.score_bits != b.second.score_bits ? a.second.score_bits > b.second.score_bits
                                                      : a.first < b.first;
  });
  if (named.size() > k) named.resize(k);
  std::vector<Hit> ordered;
  for (const auto& [name, hit] : named) {
    result.texts.add(name);
    text_bytes_ += name.size();
    ordered.push_back(hit);
  }
  for (size_t i = named.size(); i < k; ++i) result.texts.add("");
  add_hits(ordered, result);
  if (const size_t limit = engine_.limits().max_message_bytes;
      text_bytes_ + result.scores.size() * (sizeof(int64_t) + sizeof(float)) > limit) {
    throw InvalidRequest(
        concat("table ", quote(table_->name()),
               ": with its strings, the reply is over the limit of ", format_bytes(limit),
               "; send fewer queries at a time, or raise the server's "
               "--max-message-mib"),
        {.table = table_->name()});
  }
}

// Fills `named` up to k hits with the alphabetically first rows that have this score. Identical
// queries, such as the zero rows of unknown keys, share a cached answer even if they exclude
// different keys.
void Search::add_first_tied(size_t query, uint32_t score_bits, NamedHits& named) {
  const size_t k = request_.k, wanted = k + max_excluded_;
  const std::pair tie(score_bits, bytes_of_query(query));
  if (!resolved_ties_.contains(tie)) {
    if (resolved_ties_.size() >= std::min(kMaxResolvedTies, kMaxResolvedStrings / wanted))
      resolved_ties_.clear();
    resolved_ties_.emplace(tie, first_tied(query, score_bits, wanted));
  }
  const Exclusions exclusions{excluded_.data(), offsets_.empty() ? nullptr : offsets_.data()};
  for (const auto& each : resolved_ties_.at(tie)) {
    if (named.size() == k) break;
    if (!exclusions.has(query, ranking_.key(each.second.tie_break))) named.push_back(each);
  }
}

std::string Search::bytes_of_query(size_t query) const {
  std::string bytes(size_t{table_->shape().dim} * size_of(dtype_), 0);
  const std::byte* from = queries_ + query * bytes.size();
  const Placement placement = queries_on_device_ ? Placement::kDevice : Placement::kHost;
  engine_.backend().copy(bytes.data(), from, bytes.size(), placement);
  return bytes;
}

// Returns the first `wanted` rows in string order among all rows with this score, ignoring
// exclusions. It sweeps the table in ranges, and narrows a range until one sweep can return all its
// ties.
Search::NamedHits Search::first_tied(size_t query, uint32_t score_bits, size_t wanted) {
  NamedHits first;
  const auto truncate = [&] {
    if (first.size() <= wanted) return;
    std::ranges::nth_element(first, first.begin() + wanted, {}, &NamedHits::value_type::first);
    first.resize(wanted);
  };
  const auto narrower = [](uint64_t width) {
    return std::max<uint64_t>(width / 8, Sweep::kMaxHits);
  };
  ScanRange range = whole_table();
  const uint64_t end = range.last;
  for (uint64_t width = narrower(end); range.first < end;) {
    range.last = std::min(range.first + width, end);
    sweep(query, 1, Sweep::kMaxHits, range, /*excludes=*/false);
    const std::span<const Hit> hits(hits_, *hit_counts_);
    const auto tied = std::ranges::equal_range(hits, score_bits, std::greater(), &Hit::score_bits);
    if (tied.end() == hits.end() && hits.size() == Sweep::kMaxHits && width > Sweep::kMaxHits) {
      width = narrower(width);
      continue;
    }
    name_hits(tied, first);
    if (first.size() > 2 * wanted) truncate();
    if (tied.size() < Sweep::kMaxHits / 3) width = std::min(width * 2, end);
    range.first = range.last;
  }
  truncate();
  std::ranges::sort(first, {}, &NamedHits::value_type::first);
  return first;
}

void Search::name_hits(std::span<const Hit> hits, NamedHits& named) const {
  for (const Hit& hit : hits)
    named.emplace_back(KeyDictionary::text_of(ranking_.key(hit.tie_break)), hit);
}

}  // namespace hotrows
