// This header defines the host-side store of a table's string keys.
//
// Each string has an entry, and the address of that entry is the string's key in the device's
// index. So two strings can never share a key, even if their hashes collide.
#pragma once

#include <atomic>
#include <memory_resource>
#include <mutex>
#include <set>
#include <shared_mutex>
#include <span>
#include <vector>

#include "base/random.h"
#include "base/string_list.h"

namespace hotrows {

// A `KeyDictionary` maps strings to 64-bit keys. Only one thread at a time may add or erase
// strings. Any thread may call the other methods.
class KeyDictionary {
 public:
  // No entry has either of these addresses, so the index never finds these keys.
  static constexpr int64_t kAbsent = 0, kAbsentPadding = 1;

  // A `Revision` counts the dictionary's changes, so that a caller can tell whether the keys that
  // it found earlier are still valid.
  struct Revision {
    uint64_t additions = 0, erasures = 0;
  };

  // In the next three methods, `hashes` holds the XXH3 hash of each string, and `keys` has an
  // element for each string.
  //
  // Replaces each kAbsent in `keys` with the key of its string, if the string is present.
  void find(const StringList& texts, const int64_t* hashes, int64_t* keys) const;
  // Replaces each kAbsent in `keys`, adding the string if necessary, and appends the positions of
  // the added strings to `added`. Throws std::bad_alloc if the host has no room. It leaves the
  // remaining strings out once `withdrawn` is true.
  void add(const StringList& texts, const int64_t* hashes, int64_t* keys,
           std::vector<uint32_t>& added, const std::atomic<bool>& withdrawn = false);
  // Returns whether adding this many strings would rebuild the hash table, which is slow. No `add`
  // may be running.
  bool would_grow(size_t more) const { return (used_buckets_ + more) * 4 >= buckets_.size() * 3; }
  // Erases the strings at these positions, and ignores any that are absent.
  void erase(const StringList& texts, const int64_t* hashes, std::span<const uint32_t> positions);
  int64_t find(std::string_view text) const;

  Revision revision() const { return {additions_, erasures_}; }
  size_t bytes() const { return host_.bytes; }

  // Between a call with true and the matching call with false, the entries of erased strings are
  // not freed. So a host copy of the table needs the write barrier only while it copies the index,
  // and can read the strings afterwards.
  void keep_erased(bool keep);
  static std::string_view text_of(int64_t key);

 private:
  // `HostMemory` is an allocator that counts its bytes, and that throws before the host is so full
  // that Linux would kill the process.
  struct HostMemory final : std::pmr::memory_resource {
    void* do_allocate(size_t size, size_t alignment) override;
    void do_deallocate(void* block, size_t size, size_t alignment) override;
    bool do_is_equal(const memory_resource& other) const noexcept override {
      return this == &other;
    }

    std::atomic<size_t> bytes{0};
    size_t unchecked = 0;
  };
  // A `Bucket` is one entry of the hash table. It is free if its key is kAbsent.
  struct Bucket {
    int64_t hash = 0;
    int64_t key = kAbsent;
  };
  using Buckets = std::pmr::vector<Bucket>;

  std::shared_lock<std::shared_mutex> lock_to_read() const;
  std::unique_lock<std::shared_mutex> lock_to_change();
  size_t home(const Buckets& buckets, int64_t hash) const;
  // Returns the bucket that has this hash, or else the free bucket where the hash belongs.
  size_t probe(const Buckets& buckets, int64_t hash) const;
  // Returns the key of `text`, or kAbsent. `candidate` is the key in the bucket for its hash.
  int64_t match(int64_t candidate, std::string_view text) const;
  void reserve(size_t more);
  int64_t insert(size_t bucket, int64_t hash, std::string_view text);
  void remove(int64_t hash, std::string_view text);
  void vacate(size_t bucket);
  void free_entry(int64_t key);

  HostMemory host_;
  std::pmr::unsynchronized_pool_resource entries_{&host_};
  // `buckets_` is a hash table with linear probing, which holds one string for each hash. An
  // attacker can make strings with equal XXH3 hashes, so further strings with the same hash go into
  // the tree `collisions_`, where they cannot slow down other lookups.
  Buckets buckets_{1, &host_};
  std::pmr::set<std::string_view> collisions_{&entries_};
  size_t used_buckets_ = 0;
  const uint64_t salt_ = random_salt();
  std::vector<int64_t> erased_;
  size_t keep_count_ = 0;
  std::atomic<uint64_t> additions_{0}, erasures_{0};
  mutable std::shared_mutex mutex_;
  mutable std::mutex turnstile_;
};

}  // namespace hotrows
