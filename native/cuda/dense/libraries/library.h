// What our uses of cuBLASLt and cuDNN share: loading, owners, and the cache of plans.
#pragma once

#include <list>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "cuda/dense/common/queue.h"
#include "cuda/dense/libraries/abi.h"
#include "dense/view.h"

namespace hotrows::dense::gpu {

// A library would not do something, which our own kernels then do.
struct LibraryError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Never unloaded. All throw LibraryError.
class Library {
 public:
  explicit Library(const std::string& file);

  template <class... Arguments>
  class Function {
   public:
    Function(const Library& library, const char* name)
        : name_(name), call_(reinterpret_cast<decltype(call_)>(library.symbol(name))) {}

    void operator()(Arguments... arguments) const {
      if (const int status = call_(arguments...)) reject(name_, status);
    }
    bool attempt(Arguments... arguments) const { return call_(arguments...) == 0; }

   private:
    const char* name_;
    int (*call_)(Arguments...);
  };

 private:
  void* symbol(const char* name) const;
  [[noreturn]] static void reject(const char* function, int status);

  void* handle_;
};

// Declares a member of a struct that has a `library` before it.
#define HOTROWS_LOAD_FUNCTION(name, ...) Library::Function<__VA_ARGS__> name{library, #name};

struct Release {
  const Library::Function<void*>* destroy = nullptr;
  void operator()(void* handle) const { destroy->attempt(handle); }
};
using Handle = std::unique_ptr<void, Release>;

template <class Create, class... Arguments>
Handle make_handle(const Create& create, const Library::Function<void*>& destroy,
                   Arguments... arguments) {
  void* handle = nullptr;
  create(&handle, arguments...);
  return Handle(handle, {&destroy});
}

// What the libraries' kernels take for granted. Some of cuDNN's fault on less, whatever it is told.
inline constexpr uint64_t kBestAlignment = 16;

// Points an input that has no gaps at an aligned copy, if it needs one. Returns the copy's memory.
[[nodiscard]] Memory align(View& input, OpQueue& queue);

// Everything that a plan depends on.
struct PlanKey {
  std::vector<int64_t> numbers;

  PlanKey& add(std::span<const int64_t> more) {
    numbers.reserve(64);
    numbers.insert(numbers.end(), more.begin(), more.end());
    return *this;
  }
  PlanKey& add(const View& view) {
    numbers.push_back(view.rank);
    numbers.push_back(static_cast<int>(view.dtype));
    numbers.push_back(alignment_of(view.data, kBestAlignment));
    return add(view.extents()).add({view.strides.data(), view.extents().size()});
  }
};

// Keeps the plans last used, since clients choose the shapes. It also remembers refusals.
template <class Plan>
class PlanCache {
 public:
  // Null if `make` is refused.
  template <class Make>
  Plan* find(const PlanKey& key, OpQueue& queue, Make make) {
    if (const auto known = index_.find(key.numbers); known != index_.end()) {
      entries_.splice(entries_.begin(), entries_, known->second);
    } else {
      // Making one may run kernels, and time them.
      if (Capture::of(queue)) throw DeviceError("an op has no plan to capture");
      std::shared_ptr<Plan> plan;
      try {
        plan = std::make_shared<Plan>(make());
      } catch (const LibraryError&) {
        queue.check_alive();
      }
      if (entries_.size() == kMostPlans) {
        queue.synchronize();  // It may be running.
        index_.erase(entries_.back().first);
        entries_.pop_back();
      }
      index_[key.numbers] = entries_.emplace(entries_.begin(), key.numbers, std::move(plan));
    }
    const auto& plan = entries_.front().second;
    if (Capture* capture = Capture::of(queue)) capture->keep(plan);
    return plan.get();
  }

 private:
  static constexpr size_t kMostPlans = 256;
  using Entries = std::list<std::pair<std::vector<int64_t>, std::shared_ptr<Plan>>>;

  Entries entries_;  // The latest first.
  std::map<std::vector<int64_t>, typename Entries::iterator> index_;
};

inline constexpr float kOne = 1, kZero = 0;

}  // namespace hotrows::dense::gpu
