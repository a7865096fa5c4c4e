// A search for nearest neighbours, from its request to its result.
#pragma once

#include <map>

#include "device/searcher.h"
#include "engine/engine.h"
#include "wire/protobuf.h"

namespace hotrows {

// `k` keys and scores for each query, of which the first of its count are real.
struct Neighbours {
  uint64_t version = 0;
  int64_t queries = 0, k = 0;
  DType key_dtype = DType::kInt64;
  std::vector<int64_t> keys;
  StringList texts;  // Of the keys, if they are strings.
  std::vector<float> scores;
  std::vector<int64_t> counts;
  AdmissionControl::QueueSlot queue_slot;  // In the queue, to keep until the reply has left.
};

// Asked every few milliseconds, on the search's thread. True ends it as the deadline would.
using Cancelled = std::function<bool()>;

// Blocks, and starts again if a table is replaced meanwhile.
Neighbours search(Engine& engine, const SearchRequest& request, Clock::time_point deadline,
                  const Cancelled& cancelled);

// A SearchReply.
void write_neighbours(const Neighbours& result, protobuf::Writer& out);

// One try at a search. It runs on its caller's thread, so that the Executor's is free for lookups.
// The Executor reads its queries, and then keeps writes back until it ends.
class Search {
 public:
  // Checks the request, and takes a place in the queue. The queries' memory must outlive the run.
  Search(Engine& engine, SearchRequest request, Clock::time_point deadline,
         const Cancelled& cancelled);

  // Once only. Throws Stale as a job does.
  Neighbours run();

 private:
  using NamedHits = std::vector<std::pair<std::string, Hit>>;

  void check_queries();
  size_t check_exclusions();
  void copy_exclusions();
  void sort_exclusions();
  void throw_if_stopped() const;
  std::unique_lock<std::timed_mutex> lock_searcher() const;
  Memory read_queries();
  // The hits stay until the next sweep.
  void sweep(size_t first, uint32_t count, uint32_t k, const ScanRange& range,
             bool excludes = true);
  void add_hits(std::span<const Hit> hits, Neighbours& result) const;
  [[noreturn]] void reject_overflow(size_t query, const Hit& hit) const;
  void search_strings(size_t first, uint32_t count, Neighbours& result);
  void add_strings(NamedHits named, Neighbours& result);
  void add_first_tied(size_t query, uint32_t score_bits, NamedHits& named);
  NamedHits first_tied(size_t query, uint32_t score_bits, size_t wanted);
  std::string bytes_of_query(size_t query) const;
  void name_hits(std::span<const Hit> hits, NamedHits& named) const;
  ScanRange whole_table() const;

  Engine& engine_;
  SearchRequest request_;
  const Cancelled& cancelled_;
  std::vector<Executor::TableLease>
      leases_;  // They outlast what holds the tables. The searched is last.
  std::shared_ptr<Table> table_;
  std::unique_ptr<Job> job_;
  Ranking ranking_;
  size_t query_count_ = 0;  // Of queries.
  DType dtype_ = DType::kFloat32;
  const std::byte* queries_ = nullptr;
  bool queries_on_device_ = false;
  std::vector<int64_t> excluded_;  // For strings, their hashes until `sort_exclusions`.
  std::vector<uint32_t> offsets_;  // Empty if no query leaves a key out.
  size_t max_excluded_ = 0;        // By one query.
  bool has_lock_ = false;
  // What `first_tied` gave, by the merit and the query's bytes.
  std::map<std::pair<uint32_t, std::string>, NamedHits> resolved_ties_;
  Memory staging_;
  const Hit* hits_ = nullptr;
  const uint32_t* hit_counts_ = nullptr;
  size_t text_bytes_ = 0;
};

}  // namespace hotrows
