// What happened on clients' lanes. Workers count their own requests.
#pragma once

#include <map>
#include <string>

#include "base/stats.h"
#include "request/request.h"

namespace hotrows::lanes {

struct Counts {
  struct Cuts {
    uint64_t count = 0;
    std::string last;  // Who it was, and why, for the log.
  };

  std::vector<Histogram> durations{kOpLabels.size(), Histogram(kSecondsBounds)};
  Histogram sends{kSecondsBounds};
  std::map<std::string, uint64_t> errors;  // By name, or "Cancelled".
  std::map<std::string, Cuts> cuts;        // By reason.
  uint64_t too_large = 0;
};

}  // namespace hotrows::lanes
