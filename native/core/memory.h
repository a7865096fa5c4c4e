// Owned memory, and how to lay several arrays out in one block of it.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

namespace hotrows {

using Memory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// Hands out consecutive pieces of a block. Run once with no block to learn the size it needs.
class Carver {
 public:
  explicit Carver(std::byte* block = nullptr) : block_(block) {}

  template <class T>
  T* take(size_t count) {
    const size_t at = used_;
    used_ += (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    return block_ ? reinterpret_cast<T*>(block_ + at) : nullptr;
  }
  size_t used() const { return used_; }

 private:
  static constexpr size_t kAlignment = 128;  // A GPU's cache line.
  std::byte* block_;
  size_t used_ = 0;
};

}  // namespace hotrows
