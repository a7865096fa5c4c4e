// This header says how many threads long work may use on the CPU.
#pragma once

#include <sched.h>

#include <algorithm>

namespace hotrows::cpu {

// Returns half the cores that the process may use, so that the others stay free for small requests.
inline unsigned half_of_the_cores() {
  constexpr int kMaxThreads = 16;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return 1;
  return std::clamp(CPU_COUNT(&allowed) / 2, 1, kMaxThreads);
}

}  // namespace hotrows::cpu
