// Integer atomics for code that both backends share. They order nothing.
#pragma once

#include <atomic>

#include "base/numbers.h"

namespace hotrows {

// For these two, one CPU thread has the memory to itself, where a GPU has thousands at it.
HOTROWS_HOST_DEVICE uint32_t fetch_add(uint32_t* at, uint32_t amount) {
#ifdef __CUDA_ARCH__
  return atomicAdd(at, amount);
#else
  return (*at += amount) - amount;
#endif
}

// Stores `value` if there is a zero, and returns what there was.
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

// For hints that threads race for on either backend, where any winner will do.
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
