// Waits for many sockets at once.
#pragma once

#include <sys/epoll.h>

#include <array>
#include <span>

#include "base/file_descriptor.h"

namespace hotrows::lanes {

class Poller {
 public:
  // Its events come with `tag`.
  void add(int fd, void* tag) { control(EPOLL_CTL_ADD, fd, EPOLLIN, tag); }
  void await_room(int fd, void* tag, bool room) {
    control(EPOLL_CTL_MOD, fd, room ? EPOLLIN | EPOLLOUT : EPOLLIN, tag);
  }
  // Closing is not enough while the process has a copy of the socket, as the warden makes.
  void remove(int fd) { epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr); }

  // A wait of -1 has no end.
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
