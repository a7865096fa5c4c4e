// This file wraps epoll.
#pragma once

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <span>

#include "base/file_descriptor.h"

namespace hotrows::lanes {

// A `Poller` waits for events on many sockets.
class Poller {
 public:
  // Watches `fd` for input. Its events carry `tag`.
  void add(int fd, void* tag) { control(EPOLL_CTL_ADD, fd, EPOLLIN, tag); }
  // Changes the events to watch for. A failed connection is reported even if `events` is 0.
  void watch(int fd, void* tag, uint32_t events) { control(EPOLL_CTL_MOD, fd, events, tag); }
  // Closing a socket does not remove it from epoll while the process has a duplicate descriptor,
  // and the slow-client monitor makes such duplicates.
  void remove(int fd) { epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr); }

  // Waits for events. A timeout of -1 waits indefinitely.
  std::span<const epoll_event> wait(int milliseconds) {
    const int count = epoll_wait(epoll_.get(), events_.data(), events_.size(), milliseconds);
    return {events_.data(), static_cast<size_t>(std::max(count, 0))};
  }

 private:
  void control(int change, int fd, uint32_t events, void* tag) {
    epoll_event event{events, {.ptr = tag}};
    if (epoll_ctl(epoll_.get(), change, fd, &event)) {
      throw std::system_error(errno, std::generic_category(), "epoll_ctl");
    }
  }

  const FileDescriptor epoll_{epoll_create1(EPOLL_CLOEXEC), "epoll_create1"};
  std::array<epoll_event, 64> events_;
};

}  // namespace hotrows::lanes
