#include "core/search.h"

#include "core/errors.h"
#include "core/text.h"

namespace hotrows {
namespace {

// Lets writes go on, however a search ends.
struct Unpin {
  Executor& executor;
  Job& job;

  ~Unpin() { executor.unpin(job); }
};

}  // namespace

Neighbours search(Engine& engine, const SearchRequest& request, Clock::time_point deadline,
                  const std::atomic<bool>& cancelled) {
  while (true) {
    try {
      return Search(engine, request, deadline, cancelled).run();
    } catch (const Stale&) {  // The next try finds the tables of its own moment.
    }
  }
}

Neighbours Search::run() {
  Neighbours found;
  const TableSettings& settings = table_->settings();
  found.queries = count_;
  found.k = request_.k;
  found.key_dtype = settings.string_keys     ? DType::kString
                    : settings.unsigned_keys ? DType::kUInt64
                                             : DType::kInt64;
  found.keys.reserve(settings.string_keys ? 0 : count_ * found.k);
  found.scores.reserve(count_ * found.k);
  found.counts.reserve(count_);

  // The turn comes first, so that a write waits for one search, and not for all that are queued.
  const auto turn = await_turn();
  const Unpin unpin{engine_.executor(), *job_};
  const Memory rows = read_queries();
  found.version = job_->version;
  const uint32_t k = found.k + settings.string_keys;
  for (size_t first = 0; first < count_; first += Sweep::kMostQueries) {
    const uint32_t count = std::min<size_t>(count_ - first, Sweep::kMostQueries);
    sweep(first, count, k, all_places());
    if (!settings.string_keys) {
      for (size_t i = 0; i < count; ++i) add_hits({hits_ + i * k, counts_[i]}, found);
      continue;
    }
    // Settling a tie takes more sweeps.
    const std::vector<Hit> hits(hits_, hits_ + count * k);
    const std::vector<uint32_t> counts(counts_, counts_ + count);
    for (size_t i = 0; i < count; ++i) add_strings(first + i, {&hits[i * k], counts[i]}, found);
  }
  found.place = std::move(job_->place);
  return found;
}

void Search::check_time() const {
  if (!cancelled_ && Clock::now() < job_->deadline) return;
  throw Timeout(text("the search of table ", quote(table_->name()),
                     " was stopped at its deadline; allow a longer timeout, or send fewer queries "
                     "at a time"));
}

std::unique_lock<std::timed_mutex> Search::await_turn() const {
  std::unique_lock turn(engine_.search_turn(), std::try_to_lock);
  while (!turn) {
    check_time();
    // By the system's clock, since ThreadSanitizer does not know the wait that uses the steady one.
    turn.try_lock_until(std::chrono::system_clock::now() + std::chrono::milliseconds(5));
  }
  return turn;
}

// Also with no op, the job gives the search its version.
Memory Search::read_queries() {
  if (job_->ops.empty()) {
    engine_.run(*job_);
    return nullptr;
  }
  const Op& op = job_->ops[0];
  const auto lay_out = [&](Carver& block) {
    return Destination{block.take<std::byte>(op.bytes() + 1),
                       op.reports_found() ? block.take<uint8_t>(op.selection.count) : nullptr};
  };
  Carver sizes;
  lay_out(sizes);
  Memory memory = engine_.searcher().borrow(sizes.used());
  Carver block(memory.get());
  const Destination destination = lay_out(block);
  engine_.run(*job_, {&destination, 1});
  queries_ = memory.get();
  queries_on_device_ = true;
  return memory;
}

Places Search::all_places() const {
  const RowsView rows = table_->rows();
  if (!table_->keyed()) return {rows, nullptr, 0, rows.slots};
  const IndexView& index = table_->index();
  return {rows, index.cells, 0, table_->counts().size ? index.cell_count : 0};
}

void Search::sweep(size_t first, uint32_t count, uint32_t k, const Places& places) {
  check_time();
  const size_t query_bytes = size_t{places.rows.dim} * size_of(dtype_);
  const size_t excluded = offsets_.empty() ? 0 : offsets_[first + count] - offsets_[first];
  Sweep sweep{places, table_->on_host(), ranking_, queries_ + first * query_bytes, dtype_, count, k,
              {},     nullptr,           nullptr,  [this] { check_time(); }};
  std::byte* queries = nullptr;
  int64_t* keys = nullptr;
  uint32_t* offsets = nullptr;
  const auto lay_out = [&](Carver block) {
    sweep.hits = block.take<Hit>(count * k);
    sweep.counts = block.take<uint32_t>(count);
    queries = block.take<std::byte>(queries_on_device_ ? 0 : count * query_bytes);
    offsets = block.take<uint32_t>(count + 1);
    keys = block.take<int64_t>(excluded);
    return block.used();
  };
  staging_.reset();
  staging_ = engine_.staging().take(lay_out(Carver()));
  lay_out(Carver(staging_.get()));
  if (!queries_on_device_) sweep.queries = memcpy(queries, sweep.queries, count * query_bytes);
  if (excluded) {
    std::copy_n(&excluded_[offsets_[first]], excluded, keys);
    for (uint32_t i = 0; i <= count; ++i) offsets[i] = offsets_[first + i] - offsets_[first];
    sweep.exclusions = {keys, offsets};
  }
  if (const auto bad = engine_.searcher().sweep(sweep)) {
    throw InvalidRequest(text("table ", quote(table_->name()), ": query ", first + *bad,
                              " is not finite: it holds NaN, inf or a value out of range for "
                              "float32"));
  }
  hits_ = sweep.hits;
  counts_ = sweep.counts;
}

void Search::add_hits(std::span<const Hit> hits, Neighbours& found) const {
  const bool strings = found.key_dtype == DType::kString;
  for (const Hit& hit : hits) {
    found.scores.push_back(ranking_.score(hit.merit));
    if (!strings) found.keys.push_back(ranking_.key(hit.tie));
  }
  const size_t lacking = found.k - hits.size();
  const float worst = ranking_.metric == Metric::kL2 ? INFINITY : -INFINITY;
  found.scores.insert(found.scores.end(), lacking, worst);
  if (!strings) found.keys.insert(found.keys.end(), lacking, -1);
  found.counts.push_back(hits.size());
}

// The device has only the strings' hashes, so here the host puts ties in the order of their text.
void Search::add_strings(size_t query, std::span<const Hit> hits, Neighbours& found) {
  const size_t k = found.k;
  Named named;
  if (hits.size() > k && hits[k].merit == hits[k - 1].merit) {
    const uint32_t last = hits[k].merit;
    hits = hits.first(std::ranges::find(hits, last, &Hit::merit) - hits.begin());
    named = first_tied(query, last, k - hits.size());
  }
  name_hits(hits.first(std::min(hits.size(), k)), named);
  std::ranges::sort(named, [](const auto& a, const auto& b) {
    return a.second.merit != b.second.merit ? a.second.merit > b.second.merit : a.first < b.first;
  });
  std::vector<Hit> ordered;
  for (const auto& [name, hit] : named) {
    found.texts.add(name);
    text_bytes_ += name.size();
    ordered.push_back(hit);
  }
  for (size_t i = named.size(); i < k; ++i) found.texts.add("");
  add_hits(ordered, found);
  if (const size_t limit = engine_.limits().max_message_bytes;
      text_bytes_ + found.scores.size() * (sizeof(int64_t) + sizeof(float)) > limit) {
    throw InvalidRequest(text("table ", quote(table_->name()),
                              ": with its strings, the reply is over the limit of ",
                              bytes_text(limit),
                              "; send fewer queries at a time, or raise the server's "
                              "--max-message-mib"));
  }
}

// Of all the rows that have this merit, those whose text comes first. Fewer than k rows are better,
// so a sweep of few enough places holds all of its ties.
Search::Named Search::first_tied(size_t query, uint32_t merit, size_t wanted) {
  Named first;
  Places places = all_places();
  const uint64_t end = places.last;
  for (uint64_t width = end; places.first < end;) {
    places.last = std::min(places.first + width, end);
    sweep(query, 1, Sweep::kMostHits, places);
    const std::span<const Hit> hits(hits_, *counts_);
    const auto tied = std::ranges::equal_range(hits, merit, std::greater(), &Hit::merit);
    if (tied.end() == hits.end() && hits.size() == Sweep::kMostHits && width > Sweep::kMostHits) {
      width = std::max<uint64_t>(width / 8, Sweep::kMostHits);
      continue;
    }
    name_hits(tied, first);
    if (first.size() > wanted) {
      std::ranges::nth_element(first, first.begin() + wanted, {}, &Named::value_type::first);
      first.resize(wanted);
    }
    if (tied.size() < Sweep::kMostHits / 3) width = std::min(width * 2, end);
    places.first = places.last;
  }
  return first;
}

void Search::name_hits(std::span<const Hit> hits, Named& named) const {
  std::vector<int64_t> keys;
  for (const Hit& hit : hits) keys.push_back(ranking_.key(hit.tie));
  const Texts texts = table_->texts().recall(keys);
  for (size_t i = 0; i < hits.size(); ++i) named.emplace_back(texts[i], hits[i]);
}

}  // namespace hotrows
