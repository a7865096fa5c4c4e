// This file binds the Scheduler, the exchanges of requests that came by gRPC, and the tasks that
// Python runs.
#include <pybind11/numpy.h>

#include "bindings/bindings.h"
#include "dense/cancellation.h"
#include "wire/fields.h"

namespace hotrows::bindings {
namespace {

// An `ExchangeHandle` is Python's reference to an Exchange, until the reply has been sent.
class ExchangeHandle {
 public:
  ExchangeHandle(std::shared_ptr<SchedulerHandle> owner, int method, const py::bytes& message,
                 double timeout, uint64_t client, std::string_view address)
      : owner_(std::move(owner)),
        size_(bytes_of(message).size()),
        trace_(std::make_shared<RequestTrace>(owner_->scheduler.slow_requests(), "grpc",
                                              client_address(address), static_cast<Method>(method),
                                              size_)) {
    const std::shared_ptr<py::bytes> held(new py::bytes(message), [](py::bytes* last) {
      const py::gil_scoped_acquire locked;
      delete last;
    });
    exchange_ = std::make_shared<Exchange>(owner_->scheduler,
                                           Message{static_cast<Method>(method), bytes_of(message),
                                                   held, client, deadline_after(timeout)},
                                           trace_);
  }
  ~ExchangeHandle() {
    if (!try_close()) unlocked([&] { exchange_->wait(); });
  }

  // Validates the request, or throws its error. It also reserves memory for the reply unless that
  // is slow, and returns whether it did.
  bool validate() const {
    const auto exchange = share();
    bool reserves;
    {
      const auto unlocked = unlock_for(size_);
      exchange->validate();
      if ((reserves = !exchange->slow_to_reserve())) exchange->reserve();
    }
    raise_if_failed(*exchange);
    return reserves;
  }
  void reserve() const {
    const auto exchange = share();
    unlocked([&] { exchange->reserve(); });
  }

  Exchange* for_submission() {
    submitted_ = true;
    return share().get();
  }
  bool done() const { return share()->done(); }
  // Arranges for the engine's `finished_fd` to be signalled when the exchange is done. Returns
  // false if it is already done.
  bool watch() const { return share()->watch(owner_->engine->finished_fd()); }

  // Does `Exchange::collect`, and throws the request's error if it has one.
  bool collect() {
    submitted_ = false;
    const bool collected = share()->collect();
    raise_if_failed(*exchange_);
    return collected;
  }
  // Returns the serialised reply, or None if it is larger than `max_bytes`.
  py::object reply(size_t max_bytes) const {
    const auto exchange = share();
    const auto write = [&](protobuf::Writer& out) { exchange->write_reply(out); };
    const size_t size = protobuf::encoded_size(write);
    exchange->trace().reply_bytes = size;
    if (size > max_bytes) return py::none();
    return encode(write, size);
  }
  const char* label() const { return kRequestLabels[share()->label()]; }
  bool writes() const { return share()->writes(); }

  // Frees the exchange's memory once its reply has been serialised, but keeps its queue slot.
  void shrink() {
    queue_slot_ = share()->take_queue_slot();
    exchange_.reset();
  }

  // Withdraws the request and frees its memory, which a Python traceback could otherwise keep
  // alive. If the request is still running, this watches it instead and returns false.
  bool try_close() {
    if (exchange_ && submitted_ && !exchange_->done()) {
      exchange_->withdraw();
      if (watch()) return false;
    }
    exchange_.reset();
    queue_slot_.reset();
    trace_.reset();
    return true;
  }
  // Closes an exchange whose reply has been sent.
  void close_sent() {
    if (trace_) trace_->sent = Clock::now();
    try_close();
  }

 private:
  static void raise_if_failed(const Exchange& exchange) {
    if (!exchange.failure()) return;
    set_python_error(*exchange.failure());
    throw py::error_already_set();
  }

  // Returns a reference that stays valid without the GIL, when another thread may close the handle.
  std::shared_ptr<Exchange> share() const {
    if (!exchange_) throw std::logic_error("the exchange is closed");
    return exchange_;
  }

  const std::shared_ptr<SchedulerHandle> owner_;
  const size_t size_;
  std::shared_ptr<RequestTrace> trace_;
  std::shared_ptr<Exchange> exchange_;
  AdmissionControl::QueueSlot queue_slot_;
  bool submitted_ = false;
};

void submit_exchanges(SchedulerHandle&, const std::vector<ExchangeHandle*>& handles,
                      double time_budget) {
  std::vector<Exchange*> exchanges;
  for (ExchangeHandle* handle : handles) exchanges.push_back(handle->for_submission());
  py::gil_scoped_release unlocked;
  Exchange::submit(exchanges, from_seconds(time_budget));
}

// A `DenseTaskHandle` is a model run or a dense op that Python has taken, and must end with
// `finish`, `fail` or `requeue_as_long` on the same thread. Until then, the thread's dense work
// stops if the task is withdrawn or its deadline passes.
class DenseTaskHandle {
 public:
  // Each output is (dtype, shape, size in bytes).
  using Outputs = std::vector<std::tuple<int, std::vector<int64_t>, size_t>>;

  DenseTaskHandle(std::shared_ptr<SchedulerHandle> owner, Task& task)
      : owner_(std::move(owner)), task_(&task) {
    dense::current_cancellation() = {task.deadline, &task.withdrawn};
  }

  bool runs_model() const { return get().method == Method::kRunModel; }
  double seconds_left() const { return to_seconds(get().deadline - Clock::now()); }

  // Returns the request without copying it. The array keeps the bytes alive, because a traceback
  // may refer to it after the task has ended.
  py::array message() const {
    using Held = std::pair<std::shared_ptr<Engine>, std::shared_ptr<const void>>;
    const Task& task = get();
    const py::capsule base(new Held(owner_->engine, task.request.owner),
                           [](void* held) { delete static_cast<Held*>(held); });
    return py::array_t<uint8_t>(task.body.size(),
                                reinterpret_cast<const uint8_t*>(task.body.data()), base);
  }

  // Exchanges the task's queue slot for one that also covers its reply. Throws Overloaded.
  void reserve_reply(size_t bytes) const {
    Task& task = get();
    if (bytes <= task.body.size()) return;
    task.queue_slot.reset();
    task.queue_slot = owner_->engine->admission().acquire(task.request.client, bytes);
  }

  // Lays out a ComputeReply, followed by the serialised fields in `more`. Returns the bytes that
  // the caller must fill with each output's values, before it calls `finish`. They are in staging
  // memory, so a GPU can write them directly.
  std::vector<py::array> lay_out_reply(uint64_t version, const Outputs& outputs,
                                       const std::string& more) const {
    std::vector<std::pair<size_t, size_t>> ranges;
    const auto write = [&](protobuf::Writer& out) {
      ranges.clear();
      out.fixed64(field::kReplyVersion, version);
      for (const auto& [dtype, shape, bytes] : outputs) {
        write_tensor(field::kComputeReplyOutputs, {DType(dtype), shape, nullptr, bytes}, out);
        ranges.emplace_back(out.size() - bytes, bytes);
      }
      out.raw(more.data(), more.size());
    };
    Task& task = get();
    task.reply_bytes = protobuf::encoded_size(write);
    {
      const auto unlocked = unlock_for(task.reply_bytes);
      task.reply = owner_->engine->staging().take(task.reply_bytes);
    }
    protobuf::Writer out(task.reply.get());
    write(out);
    std::vector<py::array> values;
    for (const auto& [at, bytes] : ranges) {
      // With a base object, the array refers to the memory instead of copying it.
      values.push_back(py::array_t<uint8_t>(
          bytes, reinterpret_cast<uint8_t*>(task.reply.get() + at), py::none()));
    }
    return values;
  }
  void finish() { owner_->scheduler.dense().finish(release()); }
  void requeue_as_long() { owner_->scheduler.dense().requeue_as_long(release()); }
  void fail(std::string name, std::string encoded) {
    get().failure = {std::move(name), std::move(encoded)};
    finish();
  }

 private:
  Task& get() const {
    if (!task_) throw std::logic_error("the task has ended");
    return *task_;
  }
  Task& release() {
    Task& task = get();
    task_ = nullptr;
    dense::current_cancellation() = {};
    return task;
  }

  const std::shared_ptr<SchedulerHandle> owner_;
  Task* task_;
};

std::unique_ptr<DenseTaskHandle> take_dense_task(std::shared_ptr<SchedulerHandle> owner,
                                                 bool is_long) {
  Task* task = unlocked([&] { return owner->scheduler.dense().take(is_long); });
  return task ? std::make_unique<DenseTaskHandle>(std::move(owner), *task) : nullptr;
}

}  // namespace

void bind_calls(py::module_& module) {
  py::class_<SchedulerHandle, std::shared_ptr<SchedulerHandle>>(module, "Scheduler")
      .def(py::init<std::shared_ptr<Engine>, double>(), "engine"_a, "slow_seconds"_a = INFINITY)
      .def("submit", submit_exchanges)
      .def("take_dense_task", take_dense_task, "is_long"_a = false)
      .def("close_dense_queue", [](SchedulerHandle& self) { self.scheduler.dense().close(); })
      .def("take_slow_requests",
           [](SchedulerHandle& self) { return self.scheduler.slow_requests().take(); })
      .def("slow_request_counts",
           [](SchedulerHandle& self) { return self.scheduler.slow_requests().counts(); })
      .def_property_readonly("dense_tasks",
                             [](SchedulerHandle& self) { return self.scheduler.dense().size(); });
  py::class_<ExchangeHandle>(module, "Exchange")
      .def(py::init<std::shared_ptr<SchedulerHandle>, int, const py::bytes&, double, uint64_t,
                    std::string_view>(),
           "scheduler"_a, "method"_a, "message"_a, "timeout"_a, "client"_a, "address"_a = "")
      .def("validate", &ExchangeHandle::validate)
      .def("reserve", &ExchangeHandle::reserve)
      .def_property_readonly("done", &ExchangeHandle::done)
      .def("watch", &ExchangeHandle::watch)
      .def("collect", &ExchangeHandle::collect)
      .def("reply", &ExchangeHandle::reply)
      .def_property_readonly("label", &ExchangeHandle::label)
      .def_property_readonly("writes", &ExchangeHandle::writes)
      .def("shrink", &ExchangeHandle::shrink)
      .def("close_sent", &ExchangeHandle::close_sent)
      .def("try_close", &ExchangeHandle::try_close);
  py::class_<DenseTaskHandle>(module, "DenseTask")
      .def_property_readonly("runs_model", &DenseTaskHandle::runs_model)
      .def_property_readonly("seconds_left", &DenseTaskHandle::seconds_left)
      .def("message", &DenseTaskHandle::message)
      .def("reserve_reply", &DenseTaskHandle::reserve_reply)
      .def("lay_out_reply", &DenseTaskHandle::lay_out_reply)
      .def("finish", &DenseTaskHandle::finish)
      .def("requeue_as_long", &DenseTaskHandle::requeue_as_long)
      .def("fail", &DenseTaskHandle::fail);
  module.attr("OP_LABELS") = kRequestLabels;
}

}  // namespace hotrows::bindings
