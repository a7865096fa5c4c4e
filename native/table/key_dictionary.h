// The strings of a table with string keys, which stay on the host.
//
// Each string has an entry, and the address of that entry is its key in the device's index. So two
// strings can never share a key, whatever their hashes are.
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

// One thread at a time may add and erase. Any thread may do the rest.
class KeyDictionary {
 public:
  // No entry has either of these keys, so the index never finds them.
  static constexpr int64_t kAbsent = 0, kAbsentPadding = 1;

  // Counts the changes, so that a caller can tell whether the keys that it found are still right.
  struct Revision {
    uint64_t additions = 0, erasures = 0;
  };

  // In these three, `hashes` has the XXH3 hash of each text, and `keys` has room for its key.
  // Replaces each kAbsent in `keys` with the key of its text, if that has one.
  void find(const StringList& texts, const int64_t* hashes, int64_t* keys) const;
  // Replaces each kAbsent, adding its text if need be, and appends to `added` the positions of the
  // texts that it adds. Throws std::bad_alloc if the host has no room.
  void add(const StringList& texts, const int64_t* hashes, int64_t* keys,
           std::vector<uint32_t>& added);
  // Erases the texts at these positions, passing over any that is absent.
  void erase(const StringList& texts, const int64_t* hashes, std::span<const uint32_t> positions);
  int64_t find(std::string_view text) const;

  Revision revision() const { return {additions_, erasures_}; }
  size_t bytes() const { return host_.bytes; }

  // Between a call with true and its match with false, the keys of erased strings stay valid. So a
  // copy of the table holds writes back for its index alone, and gets the strings later.
  void keep_erased(bool keep);
  static std::string_view text_of(int64_t key);

 private:
  // Fails before Linux would kill the process.
  struct HostMemory final : std::pmr::memory_resource {
    void* do_allocate(size_t size, size_t alignment) override;
    void do_deallocate(void* block, size_t size, size_t alignment) override;
    bool do_is_equal(const memory_resource& other) const noexcept override {
      return this == &other;
    }

    std::atomic<size_t> bytes{0};
    size_t unchecked = 0;
  };
  struct Bucket {
    int64_t hash = 0;
    int64_t key = kAbsent;
  };
  using Buckets = std::pmr::vector<Bucket>;

  std::shared_lock<std::shared_mutex> lock_to_read() const;
  std::unique_lock<std::shared_mutex> lock_to_change();
  size_t home(const Buckets& buckets, int64_t hash) const;
  // Returns the bucket that has this hash, or else the free one that it would take.
  size_t probe(const Buckets& buckets, int64_t hash) const;
  // `candidate` is the key in the bucket of the text's hash.
  int64_t match(int64_t candidate, std::string_view text) const;
  void reserve(size_t more);
  int64_t insert(size_t bucket, int64_t hash, std::string_view text);
  void remove(int64_t hash, std::string_view text);
  void vacate(size_t bucket);
  void free_entry(int64_t key);

  HostMemory host_;
  std::pmr::unsynchronized_pool_resource entries_{&host_};
  // A hash table with linear probing, which has one string for each hash. Anyone can make strings
  // whose XXH3 hashes are equal, so further ones go into a tree, where they cannot slow others.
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
