// This header defines the Executor's metrics. The Executor keeps its own histograms, because
// prometheus_client needs the GIL.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace hotrows {

inline constexpr std::array kSecondsBounds = {10e-6,  25e-6, 50e-6,  100e-6, 150e-6, 250e-6, 400e-6,
                                              600e-6, 1e-3,  1.5e-3, 2.5e-3, 5e-3,   10e-3,  25e-3,
                                              50e-3,  0.1,   0.25,   0.5,    1.0,    2.5,    10.0};
inline constexpr std::array kBatchBounds = {1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0};

// A `Histogram` counts observations in buckets with fixed upper bounds.
struct Histogram {
  explicit Histogram(std::span<const double> upper) : bounds(upper), counts(upper.size() + 1) {}

  void observe(double value) {
    ++counts[std::ranges::lower_bound(bounds, value) - bounds.begin()];
    sum += value;
  }

  std::span<const double> bounds;
  // The counts are not cumulative. The last one is for values above every bound.
  std::vector<uint64_t> counts;
  double sum = 0;
};

// `ExecutorStats` holds the Executor's histograms. Reads and writes each have a set.
struct ExecutorStats {
  Histogram queue_seconds{kSecondsBounds};
  Histogram device_seconds{kSecondsBounds};
  Histogram batch_requests{kBatchBounds};
};

}  // namespace hotrows
