#include "core/engine.h"

#include "core/check.h"
#include "core/errors.h"

namespace hotrows {
namespace {

using namespace std::chrono_literals;

// How long a caller that must block anyway spins before it sleeps.
constexpr auto kBlockingPatience = 2ms;
// The queue holds this many of the largest messages, and never less than a default server's.
constexpr size_t kQueuedMessages = 4;
constexpr size_t kLeastQueueBytes = size_t{1} << 30;

bool lacks_state(const Step& step) {
  return step.kind == OpKind::kUpdate && step.table->lacks_state();
}

Clock::time_point deadline_after(double seconds) {
  constexpr double kNever = 1e9;  // Much more would overflow the clock.
  if (!(seconds < kNever)) return Clock::time_point::max();
  const std::chrono::duration<double> timeout(std::max(seconds, 0.0));
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(timeout);
}

}  // namespace

Engine::Engine(std::unique_ptr<Backend> backend, const Limits& limits)
    : backend_(std::move(backend)),
      limits_(limits),
      staging_(*backend_),
      admission_(limits.max_queue,
                 std::max(kQueuedMessages * limits.max_message_bytes, kLeastQueueBytes)),
      executor_(*backend_) {}

std::unique_ptr<Job> Engine::check(Request request, double timeout) {
  const auto deadline = deadline_after(timeout);
  auto job = hotrows::check(std::move(request),
                            {catalog_, admission_, staging_, limits_.max_message_bytes});
  job->deadline = deadline;
  return job;
}

bool Engine::slow_to_reserve(const Job& job) {
  constexpr size_t kLarge = size_t{16} << 20;
  return job.work > kLarge || std::ranges::any_of(job.steps, lacks_state);
}

void Engine::reserve_state(const Job& job) {
  std::lock_guard lock(state_mutex_);
  // All or none, so that a write that is refused leaves nothing behind.
  std::vector<std::pair<Table*, Memory>> states;
  for (const Step& step : job.steps) {
    if (lacks_state(step)) states.emplace_back(step.table, step.table->make_state());
  }
  for (auto& [table, state] : states) table->adopt_state(std::move(state));
}

void Engine::reserve(Job& job, std::span<const Destination> destinations) {
  if (std::ranges::any_of(job.steps, lacks_state)) reserve_state(job);
  if (job.kind != JobKind::kRead) return;
  const auto lay_out = [&](Carver block) {
    for (size_t i = 0; i < job.ops.size(); ++i) {
      Op& op = job.ops[i];
      if (!destinations.empty() && (op.ids_on_device || backend_->shares_host_memory())) {
        op.rows = destinations[i].rows;
        op.found = destinations[i].found;
      } else {
        op.rows = block.take<std::byte>(op.bytes());
        if (op.selection.may_skip) op.found = block.take<uint8_t>(op.selection.count);
      }
    }
    return block.used();
  };
  if (const size_t bytes = lay_out(Carver())) {
    job.outputs = staging_.take(bytes);
    lay_out(Carver(job.outputs.get()));
  }
}

void Engine::collect(const Job& job, std::span<const Destination> destinations) {
  if (job.error) std::rethrow_exception(job.error);
  if (job.fault && *job.fault) explain_fault(job, *backend_);
  for (size_t i = 0; i < destinations.size(); ++i) {
    const Op& op = job.ops[i];
    if (!op.rows || op.rows == destinations[i].rows) continue;
    memcpy(destinations[i].rows, op.rows, op.bytes());
    if (op.found) memcpy(destinations[i].found, op.found, op.selection.count);
  }
}

void Engine::run(Job& job, std::span<const Destination> destinations) {
  reserve(job, destinations);
  Job* const jobs[] = {&job};
  executor_.submit(jobs, kBlockingPatience);
  executor_.wait(job);
  collect(job, destinations);
}

uint64_t Engine::hold_writes(double timeout) {
  Job hold;
  hold.kind = JobKind::kHold;
  hold.deadline = deadline_after(timeout);
  run(hold);
  return hold.version;
}

uint64_t Engine::scan(const Table& table, std::byte* out, double timeout) {
  // In pieces, so that the deadline is kept and lookups get their share of the bus.
  constexpr size_t kPiece = size_t{16} << 20;
  const auto deadline = deadline_after(timeout);
  const auto* rows = static_cast<const std::byte*>(table.rows().data);
  const uint64_t version = hold_writes(timeout);
  const auto release = [](Executor* executor) { executor->release_writes(); };
  const std::unique_ptr<Executor, decltype(release)> held(&executor_);
  for (size_t at = 0; at < table.row_bytes(); at += kPiece) {
    if (Clock::now() > deadline)
      throw Timeout("the table was not copied in time; allow a longer timeout");
    backend_->copy_to_host(out + at, rows + at, std::min(kPiece, table.row_bytes() - at));
  }
  return version;
}

}  // namespace hotrows
