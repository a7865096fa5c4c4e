// The strings that a table's keys are the hashes of. They stay on the host, and reads never use
// them.
#pragma once

#include <atomic>
#include <memory_resource>
#include <string>
#include <unordered_map>

namespace hotrows {

// For one thread at a time, but for `bytes`.
class KeyTexts {
 public:
  // Null if the key is absent.
  const std::pmr::string* find(int64_t key) const;
  // Throws std::bad_alloc if the host has no room.
  void add(int64_t key, std::string_view text) { texts_.try_emplace(key, text); }
  void erase(int64_t key) { texts_.erase(key); }
  size_t bytes() const { return host_.bytes; }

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

  HostMemory host_;
  std::pmr::unsynchronized_pool_resource arena_{&host_};
  std::pmr::unordered_map<int64_t, std::pmr::string> texts_{&arena_};
};

}  // namespace hotrows
