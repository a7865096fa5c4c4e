// This header defines the integer atomics for code that runs on both backends. They are relaxed, so
// they do not order other memory accesses.
#pragma once

#include <atomic>

#include "base/numbers.h"

namespace hotrows {

// `fetch_add` and `store_if_zero` are atomic only on a GPU, where thousands of threads share the
// memory. The CPU backend calls them from one thread at a time.
HOTROWS_HOST_DEVICE uint32_t fetch_add(uint32_t* at, uint32_t amount) {
#ifdef __CUDA_ARCH__
  return atomicAdd(at, amount);
#else
  return (*at += amount) - amount;
#endif
}

// Stores `value` if `*at` is zero, and returns the previous value.
template <class T>
HOTROWS_HOST_DEVICE T store_if_zero(T* at, T value) {
#ifdef __CUDA_ARCH__
  using Word = std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long>;
  return atomicCAS(reinterpret_cast<Word*>(at), Word{0}, static_cast<Word>(value));
#else
  const T there = *at;
  if (!there) *at = value;
  return there;
#endif
}

// `load_relaxed` and `store_relaxed` are atomic on both backends. They are for values that threads
// may overwrite concurrently, where it does not matter which write wins.
template <class T>
HOTROWS_HOST_DEVICE T load_relaxed(T& hint) {
#ifdef __CUDA_ARCH__
  return hint;
#else
  return std::atomic_ref(hint).load(std::memory_order_relaxed);
#endif
}

template <class T>
HOTROWS_HOST_DEVICE void store_relaxed(T& hint, std::type_identity_t<T> value) {
#ifdef __CUDA_ARCH__
  hint = value;
#else
  std::atomic_ref(hint).store(value, std::memory_order_relaxed);
#endif
}

}  // namespace hotrows
