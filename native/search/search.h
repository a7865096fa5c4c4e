// This file runs nearest-neighbour searches. search/validate.cpp validates their requests.
#pragma once

#include <map>

#include "device/searcher.h"
#include "engine/engine.h"
#include "wire/protobuf.h"

namespace hotrows {

// `Neighbours` is the result of a search. It has `k` keys and scores for each query, of which the
// first `counts[query]` are hits and the rest are padding.
struct Neighbours {
  uint64_t version = 0;
  int64_t queries = 0, k = 0;
  DType key_dtype = DType::kInt64;
  std::vector<int64_t> keys;
  StringList texts;  // This replaces `keys` if the table has string keys.
  std::vector<float> scores;
  std::vector<int64_t> counts;
  AdmissionControl::QueueSlot queue_slot;  // The caller keeps this until the reply has been sent.
};

// Runs a search on the calling thread, and restarts it if one of its tables is replaced meanwhile.
Neighbours search(Engine& engine, const SearchRequest& request, Clock::time_point deadline,
                  const Checkpoint& checkpoint);

// Writes a SearchReply.
void write_neighbours(const Neighbours& result, protobuf::Writer& out);

// A `Search` is one attempt at a search. It runs on the caller's thread, which leaves the
// Executor's thread free for lookups. The Executor only reads the queries, and then holds back
// the writes to the searched table until the search ends.
class Search {
 public:
  // Validates the request and takes a queue slot. The queries' memory must stay valid until `run`
  // returns.
  Search(Engine& engine, SearchRequest request, Clock::time_point deadline,
         const Checkpoint& checkpoint);

  // Runs the search, and may be called only once. Throws Stale if a table is replaced meanwhile.
  Neighbours run();

 private:
  using NamedHits = std::vector<std::pair<std::string, Hit>>;

  void check_queries();
  size_t check_exclusions();
  void copy_exclusions();
  void sort_exclusions();
  void throw_if_stopped() const;
  Memory read_queries();
  // Finds the best `k` rows in `range` for `count` queries, starting with query `first`. The
  // results stay in `hits_` and `hit_counts_` until the next sweep.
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
  const Checkpoint& callers_checkpoint_;
  const Checkpoint checkpoint_ = [this] { throw_if_stopped(); };
  // The leases are declared first so that they outlive the members that own the tables. The last
  // lease is for the searched table.
  std::vector<Executor::TableLease> leases_;
  std::shared_ptr<Table> table_;
  std::unique_ptr<Job> job_;
  Ranking ranking_;
  size_t query_count_ = 0;
  DType dtype_ = DType::kFloat32;
  const std::byte* queries_ = nullptr;
  bool queries_on_device_ = false;
  // These are the keys that all queries exclude. String keys are held as hashes until
  // `sort_exclusions`.
  std::vector<int64_t> excluded_;
  // This gives each query's start in `excluded_`, and is empty if no key is excluded.
  std::vector<uint32_t> offsets_;
  size_t max_excluded_ = 0;  // The most keys that any one query excludes.
  // This caches the results of `first_tied`, by score and by the query's bytes.
  std::map<std::pair<uint32_t, std::string>, NamedHits> resolved_ties_;
  Memory staging_;
  const Hit* hits_ = nullptr;
  const uint32_t* hit_counts_ = nullptr;
  size_t text_bytes_ = 0;
};

}  // namespace hotrows
