#include "table/key_dictionary.h"

#include <algorithm>

#include "base/xxh3.h"
#include "device/hash_index.h"
#include "memory/host_memory.h"

namespace hotrows {
namespace {

// An entry is the length of its string, and then the string's bytes.
using EntryLength = uint16_t;
static_assert(kLongestHashed <= UINT16_MAX);

// A lock is held for this many strings at a time, so that neither reads nor writes wait long.
constexpr size_t kStringsPerLock = 128;

int64_t key_of_stored(std::string_view stored) {
  return reinterpret_cast<int64_t>(stored.data() - sizeof(EntryLength));
}

}  // namespace

std::string_view KeyDictionary::text_of(int64_t key) {
  const auto* entry = reinterpret_cast<const char*>(key);
  EntryLength length;
  memcpy(&length, entry, sizeof length);
  return {entry + sizeof length, length};
}

// Both locks go through `turnstile_`, because with a shared_mutex alone a steady stream of readers
// could starve a writer.
std::shared_lock<std::shared_mutex> KeyDictionary::lock_to_read() const {
  std::lock_guard in_order(turnstile_);
  return std::shared_lock(mutex_);
}

std::unique_lock<std::shared_mutex> KeyDictionary::lock_to_change() {
  std::lock_guard in_order(turnstile_);
  return std::unique_lock(mutex_);
}

size_t KeyDictionary::home(const Buckets& buckets, int64_t hash) const {
  return scale_hash(mix(hash ^ salt_), buckets.size());
}

size_t KeyDictionary::probe(const Buckets& buckets, int64_t hash) const {
  size_t at = home(buckets, hash);
  while (buckets[at].key != kAbsent && buckets[at].hash != hash) {
    at = at + 1 == buckets.size() ? 0 : at + 1;
  }
  return at;
}

int64_t KeyDictionary::match(int64_t candidate, std::string_view text) const {
  if (candidate != kAbsent && text_of(candidate) == text) return candidate;
  const auto other = collisions_.find(text);
  return other == collisions_.end() ? kAbsent : key_of_stored(*other);
}

int64_t KeyDictionary::find(std::string_view text) const {
  const auto lock = lock_to_read();
  return match(buckets_[probe(buckets_, xxh3(text))].key, text);
}

// Each string costs two cache misses, for its bucket and for its entry. Three passes with
// prefetching let the misses of many strings overlap.
void KeyDictionary::find(const StringList& texts, const int64_t* hashes, int64_t* keys) const {
  for (size_t next = 0; next < texts.size();) {
    size_t wanted[kStringsPerLock], count = 0;
    for (; next < texts.size() && count < kStringsPerLock; ++next) {
      if (keys[next] == kAbsent) wanted[count++] = next;
    }
    const std::span positions(wanted, count);
    const auto lock = lock_to_read();
    for (size_t i : positions) __builtin_prefetch(&buckets_[home(buckets_, hashes[i])]);
    for (size_t i : positions) {
      keys[i] = buckets_[probe(buckets_, hashes[i])].key;
      __builtin_prefetch(reinterpret_cast<const void*>(keys[i]));
    }
    for (size_t i : positions) keys[i] = match(keys[i], texts[i]);
  }
}

void KeyDictionary::add(const StringList& texts, const int64_t* hashes, int64_t* keys,
                        std::vector<uint32_t>& added, const std::atomic<bool>& withdrawn) {
  // Reserve first, so that a failed allocation cannot leave a string added but not listed.
  added.reserve(added.size() + std::count(keys, keys + texts.size(), kAbsent));
  for (size_t first = 0; first < texts.size() && !withdrawn; first += kStringsPerLock) {
    const size_t last = std::min(first + kStringsPerLock, texts.size());
    const size_t absent = std::count(keys + first, keys + last, kAbsent);
    if (!absent) continue;
    reserve(absent);
    const auto lock = lock_to_change();
    for (size_t i = first; i < last; ++i) __builtin_prefetch(&buckets_[home(buckets_, hashes[i])]);
    for (size_t i = first; i < last; ++i) {
      if (keys[i] != kAbsent) continue;
      const size_t bucket = probe(buckets_, hashes[i]);
      if ((keys[i] = match(buckets_[bucket].key, texts[i])) != kAbsent) continue;
      keys[i] = insert(bucket, hashes[i], texts[i]);
      added.push_back(i);
    }
    ++additions_;
  }
}

// The larger hash table is built without the lock, so that reads continue meanwhile.
void KeyDictionary::reserve(size_t more) {
  if (!would_grow(more)) return;
  Buckets larger((used_buckets_ + more) * 2, &host_);
  for (const Bucket& bucket : buckets_) {
    if (bucket.key != kAbsent) larger[probe(larger, bucket.hash)] = bucket;
  }
  const auto lock = lock_to_change();
  buckets_.swap(larger);
}

int64_t KeyDictionary::insert(size_t bucket, int64_t hash, std::string_view text) {
  const auto length = static_cast<EntryLength>(text.size());
  auto* entry = static_cast<char*>(entries_.allocate(sizeof length + length, alignof(EntryLength)));
  memcpy(entry, &length, sizeof length);
  std::ranges::copy(text, entry + sizeof length);
  const auto key = reinterpret_cast<int64_t>(entry);
  if (buckets_[bucket].key == kAbsent) {
    buckets_[bucket] = {hash, key};
    ++used_buckets_;
  } else {
    collisions_.insert(text_of(key));
  }
  return key;
}

void KeyDictionary::erase(const StringList& texts, const int64_t* hashes,
                          std::span<const uint32_t> positions) {
  for (size_t first = 0; first < positions.size(); first += kStringsPerLock) {
    const size_t count = std::min(kStringsPerLock, positions.size() - first);
    const auto lock = lock_to_change();
    ++erasures_;
    for (uint32_t i : positions.subspan(first, count)) remove(hashes[i], texts[i]);
  }
}

void KeyDictionary::remove(int64_t hash, std::string_view text) {
  const size_t bucket = probe(buckets_, hash);
  const int64_t key = match(buckets_[bucket].key, text);
  if (key == kAbsent) return;
  if (key == buckets_[bucket].key) {
    vacate(bucket);
  } else {
    collisions_.erase(text);
  }
  if (keep_count_) {
    erased_.push_back(key);
  } else {
    free_entry(key);
  }
}

// Frees a bucket and shifts later entries back into the gap, because a probe stops at the first
// free bucket.
void KeyDictionary::vacate(size_t gap) {
  const size_t size = buckets_.size();
  const auto distance = [size](size_t from, size_t to) { return (to + size - from) % size; };
  for (size_t at = (gap + 1) % size; buckets_[at].key != kAbsent; at = (at + 1) % size) {
    if (distance(home(buckets_, buckets_[at].hash), at) < distance(gap, at)) continue;
    buckets_[gap] = buckets_[at];
    gap = at;
  }
  buckets_[gap] = {};
  --used_buckets_;
}

void KeyDictionary::free_entry(int64_t key) {
  entries_.deallocate(reinterpret_cast<void*>(key), sizeof(EntryLength) + text_of(key).size(),
                      alignof(EntryLength));
}

void KeyDictionary::keep_erased(bool keep) {
  const auto lock = lock_to_change();
  keep_count_ += keep ? 1 : -1;
  if (keep_count_) return;
  for (int64_t key : erased_) free_entry(key);
  erased_ = {};
}

void* KeyDictionary::HostMemory::do_allocate(size_t size, size_t alignment) {
  // Checks are spaced out, because each one reads several files.
  constexpr size_t kBetweenChecks = size_t{1} << 20;
  if ((unchecked += size) >= kBetweenChecks) {
    if (!host_has_room(size)) throw std::bad_alloc();
    unchecked = 0;
  }
  void* block = std::pmr::new_delete_resource()->allocate(size, alignment);
  bytes += size;
  return block;
}

void KeyDictionary::HostMemory::do_deallocate(void* block, size_t size, size_t alignment) {
  std::pmr::new_delete_resource()->deallocate(block, size, alignment);
  bytes -= size;
}

}  // namespace hotrows
