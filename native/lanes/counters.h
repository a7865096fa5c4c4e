// This file defines the metrics of clients' lanes. Workers count their own requests.
#pragma once

#include <map>

#include "base/stats.h"
#include "calls/exchange.h"

namespace hotrows::lanes {

// `LaneCounters` holds the metrics of one thread.
struct LaneCounters {
  // `Events` counts one kind of event, and may describe the last one for a log message.
  struct Events {
    uint64_t count = 0;
    std::string peer, detail;

    void add(std::string last_peer, std::string last_detail) {
      *this = {count + 1, std::move(last_peer), std::move(last_detail)};
    }
  };

  std::vector<Histogram> durations{kRequestLabels.size(), Histogram(kSecondsBounds)};
  std::vector<Histogram> sends{2, Histogram(kSecondsBounds)};  // The second is for writes.
  // Errors are counted by name, and their detail is a serialised Error. "Cancelled" counts clients
  // that left before their request ended.
  std::map<std::string, Events> errors;
  // The clients that the server disconnected are counted by reason, and their detail is the cause.
  std::map<std::string, Events> disconnects;
};

}  // namespace hotrows::lanes
