// This file implements convolution with cuDNN's graph API, which is the only API that reports how
// each kernel affects precision.
#include <algorithm>

#include "cuda/dense/libraries/cudnn.h"
#include "dense/cancellation.h"

namespace hotrows::dense::gpu {
namespace {

constexpr size_t kMaxWorkspace = size_t{512} << 20;
// From this many multiply-adds, cuDNN's first few suggestions are timed, because its first is often
// not the fastest. As in torch, these may use the Winograd or Fourier transform, which round even
// small integers, or may keep partial sums in the result's dtype.
constexpr double kTimedFrom = 1 << 27;
constexpr size_t kMaxTimed = 12;
constexpr int64_t kIds[] = {'x', 'w', 'y'};

// A `Descriptor` builds one cuDNN backend descriptor, attribute by attribute.
class Descriptor {
 public:
  Descriptor(const abi::Cudnn& api, int type) : api_(api) {
    void* made = nullptr;
    api.cudnnBackendCreateDescriptor(type, &made);
    handle = Handle(made, {&api.cudnnBackendDestroyDescriptor});
  }

  template <class T>
  Descriptor& set(int attribute, int type, T value) {
    return set(attribute, type, 1, &value);
  }
  Descriptor& set(int attribute, int type, int64_t count, const void* values) {
    api_.cudnnBackendSetAttribute(handle.get(), attribute, type, count, values);
    return *this;
  }
  Descriptor& numbers(int attribute, std::span<const int64_t> values) {
    return set(attribute, abi::CUDNN_TYPE_INT64, values.size(), values.data());
  }
  Descriptor& part(int attribute, void* other) {
    return set(attribute, abi::CUDNN_TYPE_BACKEND_DESCRIPTOR, other);
  }
  Handle finish() {
    api_.cudnnBackendFinalize(handle.get());
    return std::move(handle);
  }

  Handle handle;

 private:
  const abi::Cudnn& api_;
};

}  // namespace

// A `Planner` chooses the cuDNN engine for one convolution, among those whose precision is
// acceptable.
class Cudnn::Planner {
 public:
  Planner(Cudnn& cudnn, const Convolution& convolution)
      : cudnn_(cudnn),
        api_(cudnn.api_),
        convolution_(convolution),
        timed_(double(convolution.out.size()) * convolution.w.size() / convolution.w.shape[0] >=
               kTimedFrom) {}

  ConvolutionPlan plan() {
    void* const graph = describe();
    std::vector<ConvolutionPlan> plans;
    for (int mode : {abi::CUDNN_HEUR_MODE_A, abi::CUDNN_HEUR_MODE_FALLBACK}) {
      for (Handle& config : suggestions(graph, mode)) {
        if (plans.size() == (timed_ ? kMaxTimed : 1)) break;
        check_cancelled();
        if (auto made = build(std::move(config))) plans.push_back(std::move(*made));
      }
    }
    if (plans.empty()) throw LibraryError("no engine");
    ConvolutionPlan best = std::move(plans[timed_ ? fastest(plans) : 0]);
    std::ranges::move(parts_, std::back_inserter(best.parts));
    return best;
  }

 private:
  void* keep(Descriptor& descriptor) { return parts_.emplace_back(descriptor.finish()).get(); }

  // Reads an attribute, and returns how many values it has.
  int64_t get(void* from, int attribute, int type, int64_t most, void* values) const {
    int64_t count = 0;
    api_.cudnnBackendGetAttribute(from, attribute, type, most, &count, values);
    return count;
  }

  void* tensor(const View& view, int64_t id) {
    const int64_t alignment = kBestAlignment;
    return keep(
        Descriptor(api_, abi::CUDNN_BACKEND_TENSOR_DESCRIPTOR)
            .set(abi::CUDNN_ATTR_TENSOR_DATA_TYPE, abi::CUDNN_TYPE_DATA_TYPE, type_of(view.dtype))
            .numbers(abi::CUDNN_ATTR_TENSOR_DIMENSIONS, view.extents())
            .numbers(abi::CUDNN_ATTR_TENSOR_STRIDES, {view.strides.data(), view.extents().size()})
            .numbers(abi::CUDNN_ATTR_TENSOR_UNIQUE_ID, {&id, 1})
            .numbers(abi::CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, {&alignment, 1}));
  }

  // Builds the operation graph. cuDNN infers the number of groups from the shapes.
  void* describe() {
    using namespace abi;
    const Window& window = convolution_.window;
    void* const settings = keep(
        Descriptor(api_, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
            .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
            .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE,
                 CUDNN_CROSS_CORRELATION)
            .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, int64_t(window.size.size()))
            .numbers(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, window.before)
            .numbers(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, window.after)
            .numbers(CUDNN_ATTR_CONVOLUTION_DILATIONS, window.dilation)
            .numbers(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, window.stride));
    void* const operation = keep(
        Descriptor(api_, CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR)
            .part(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, tensor(convolution_.x, kIds[0]))
            .part(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, tensor(convolution_.w, kIds[1]))
            .part(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, tensor(convolution_.out, kIds[2]))
            .part(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, settings)
            .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_TYPE_FLOAT, kOne)
            .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, CUDNN_TYPE_FLOAT, kZero));
    return keep(
        Descriptor(api_, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
            .part(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation)
            .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, cudnn_.handle_.get()));
  }

  // Returns the engine configurations that cuDNN suggests, the most promising first.
  std::vector<Handle> suggestions(void* graph, int mode) try {
    using namespace abi;
    void* const heuristic = keep(Descriptor(api_, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
                                     .part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
                                     .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode));
    const auto results = [&](int64_t most, void** into) {
      return get(heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, most,
                 into);
    };
    std::vector<Handle> configs(results(0, nullptr));
    std::vector<void*> handles;
    for (Handle& config : configs) {
      config = std::move(Descriptor(api_, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).handle);
      handles.push_back(config.get());
    }
    if (!handles.empty())
      configs.resize(std::min<size_t>(results(handles.size(), handles.data()), handles.size()));
    return configs;
  } catch (const LibraryError&) {
    return {};
  }

  bool allowed(void* config) const {
    using namespace abi;
    const Descriptor described(api_, CUDNN_BACKEND_ENGINE_DESCRIPTOR);
    void* engine = described.handle.get();
    get(config, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &engine);
    const auto notes = [&](int attribute, int type) {
      std::vector<int> all(get(engine, attribute, type, 0, nullptr));
      if (!all.empty()) get(engine, attribute, type, all.size(), all.data());
      return [all](int note) { return std::ranges::count(all, note) > 0; };
    };
    const auto has = notes(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE);
    const auto does = notes(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE);
    const bool full_float32 = convolution_.x.dtype == DType::kFloat32 && !convolution_.tf32;
    const bool rounds_more = has(CUDNN_NUMERICAL_NOTE_WINOGRAD) || has(CUDNN_NUMERICAL_NOTE_FFT) ||
                             has(CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION);
    return !has(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC) &&
           !has(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS) &&
           !(full_float32 && has(CUDNN_NUMERICAL_NOTE_TENSOR_CORE)) && (timed_ || !rounds_more) &&
           // Compiling at run time would take seconds for each shape.
           !does(CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION);
  }

  std::optional<ConvolutionPlan> build(Handle config) const try {
    using namespace abi;
    if (!allowed(config.get())) return std::nullopt;
    ConvolutionPlan plan;
    plan.executable =
        Descriptor(api_, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
            .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, cudnn_.handle_.get())
            .part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config.get())
            .finish();
    plan.parts.push_back(std::move(config));
    get(plan.executable.get(), CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1,
        &plan.workspace_bytes);
    if (plan.workspace_bytes > kMaxWorkspace) return std::nullopt;
    return plan;
  } catch (const LibraryError&) {
    return std::nullopt;
  }

  // Times a plan, and returns infinity if the plan cannot run.
  float milliseconds(const ConvolutionPlan& plan) const try {
    OpQueue& queue = cudnn_.queue_;
    const cuda::OwnedEvent start = make_event(0), end = make_event(0);
    // An untimed run goes first, to keep the GPU busy while the timed run is launched.
    if (!cudnn_.execute(plan, convolution_)) return INFINITY;
    check(cudaEventRecord(start.get(), queue.stream()), "timing a convolution");
    if (!cudnn_.execute(plan, convolution_)) return INFINITY;
    check(cudaEventRecord(end.get(), queue.stream()), "timing a convolution");
    queue.synchronize();
    float taken = 0;
    check(cudaEventElapsedTime(&taken, start.get(), end.get()), "timing a convolution");
    return taken;
  } catch (const LibraryError&) {
    cudnn_.queue_.check_alive();
    return INFINITY;
  }

  size_t fastest(const std::vector<ConvolutionPlan>& plans) const {
    constexpr int kRounds = 3;
    constexpr float kTimeBudgetMs = 250;  // After this long, the best plan so far is used.
    std::vector<float> times(plans.size(), INFINITY);
    float spent = 0;
    for (int round = 0; round < kRounds; ++round) {
      for (size_t i = 0; i < plans.size() && spent < kTimeBudgetMs; ++i) {
        if (round && !(times[i] < 2 * std::ranges::min(times))) continue;
        check_cancelled();
        const float taken = milliseconds(plans[i]);
        times[i] = std::min(times[i], taken);
        if (taken < INFINITY) spent += 2 * taken;
      }
    }
    return std::ranges::min_element(times) - times.begin();
  }

  Cudnn& cudnn_;
  const abi::Cudnn& api_;
  const Convolution& convolution_;
  const bool timed_;
  std::vector<Handle> parts_;
};

bool Cudnn::execute(const ConvolutionPlan& plan, const Convolution& convolution) {
  const Memory workspace =
      plan.workspace_bytes ? queue_.try_allocate(plan.workspace_bytes) : nullptr;
  if (plan.workspace_bytes && !workspace) return false;
  const std::array<void*, 4> addresses{convolution.x.data, convolution.w.data, convolution.out.data,
                                       workspace.get()};
  if (addresses != plan.addresses) {
    plan.pack =
        Descriptor(api_, abi::CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
            .set(abi::CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, abi::CUDNN_TYPE_VOID_PTR, 3,
                 addresses.data())
            .numbers(abi::CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, kIds)
            .set(abi::CUDNN_ATTR_VARIANT_PACK_WORKSPACE, abi::CUDNN_TYPE_VOID_PTR, addresses[3])
            .finish();
    plan.addresses = addresses;
  }
  api_.cudnnBackendExecute(handle_.get(), plan.executable.get(), plan.pack.get());
  return true;
}

bool Cudnn::convolve(Convolution convolution) {
  const Window& window = convolution.window;
  // Few of cuDNN's engines support asymmetric padding.
  if (window.before != window.after) return false;
  const Memory copies[] = {align(convolution.x, queue_), align(convolution.w, queue_)};
  PlanKey key{{convolution.tf32}};
  key.add(convolution.x).add(convolution.w).add(convolution.out);
  key.add(window.stride).add(window.dilation).add(window.before);
  const ConvolutionPlan* plan =
      plans_.find(key, queue_, [&] { return Planner(*this, convolution).plan(); });
  return plan && execute(*plan, convolution);
}

}  // namespace hotrows::dense::gpu
