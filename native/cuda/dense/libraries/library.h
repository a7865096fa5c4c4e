// This header defines what the wrappers of cuBLASLt and cuDNN share: dynamic loading, owners of
// handles, and the cache of plans.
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

// A `LibraryError` means that a library could not load or could not run an op. The caller then
// falls back to our own kernels.
struct LibraryError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A `Library` is a shared library that is opened with dlopen and never unloaded. Every failure
// throws LibraryError.
class Library {
 public:
  explicit Library(const std::string& file);

  // A `Function` calls one function of the library, and throws if the status is not 0.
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

// Declares and loads a function, as a member of a struct whose first member is `library`.
#define HOTROWS_LOAD_FUNCTION(name, ...) Library::Function<__VA_ARGS__> name{library, #name};

// `HandleDeleter` is the deleter of a library's `Handle`.
struct HandleDeleter {
  const Library::Function<void*>* destroy = nullptr;
  void operator()(void* handle) const { destroy->attempt(handle); }
};
using Handle = std::unique_ptr<void, HandleDeleter>;

template <class Create, class... Arguments>
Handle make_handle(const Create& create, const Library::Function<void*>& destroy,
                   Arguments... arguments) {
  void* handle = nullptr;
  create(&handle, arguments...);
  return Handle(handle, {&destroy});
}

// The libraries' kernels assume this alignment. Some of cuDNN's fault on less, whatever alignment
// is declared to them.
inline constexpr uint64_t kBestAlignment = 16;

// If an input, which must have no gaps, is not aligned, this points it at an aligned copy and
// returns the copy's memory.
[[nodiscard]] Memory align(View& input, OpQueue& queue);

// A `PlanKey` holds everything that a plan depends on.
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

// A `PlanCache` is an LRU cache of plans. It is bounded, because clients choose the shapes. It also
// remembers the keys for which the library has no plan.
template <class Plan>
class PlanCache {
 public:
  // Returns the cached plan, or calls `make` for a new one. It returns null if `make` threw
  // LibraryError.
  template <class Make>
  Plan* find(const PlanKey& key, OpQueue& queue, Make make) {
    if (const auto known = index_.find(key.numbers); known != index_.end()) {
      entries_.splice(entries_.begin(), entries_, known->second);
    } else {
      // A plan cannot be made during a capture, because making one may run and time kernels.
      if (Capture::of(queue)) throw DeviceError("an op has no plan to capture");
      std::shared_ptr<Plan> plan;
      try {
        plan = std::make_shared<Plan>(make());
      } catch (const LibraryError&) {
        queue.check_alive();
      }
      if (entries_.size() == kMaxPlans) {
        queue.synchronize();  // The evicted plan may still be running.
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
  static constexpr size_t kMaxPlans = 256;
  using Entries = std::list<std::pair<std::vector<int64_t>, std::shared_ptr<Plan>>>;

  Entries entries_;  // The most recently used entry is first.
  std::map<std::vector<int64_t>, typename Entries::iterator> index_;
};

inline constexpr float kOne = 1, kZero = 0;

}  // namespace hotrows::dense::gpu
