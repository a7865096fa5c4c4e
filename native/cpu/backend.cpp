// This file implements `Backend` for the CPU.
#include "device/backend.h"

#include <cstdlib>
#include <fstream>

#include "cpu/search/searcher.h"
#include "cpu/stream.h"
#include "cpu/write/write.h"
#include "memory/host_memory.h"

namespace hotrows {
namespace {

// `CpuBackend` keeps tables in host memory and runs jobs on host threads. It is the readable
// reference for the CUDA backend.
class CpuBackend final : public Backend {
 public:
  std::string device() const override { return "cpu"; }
  std::string device_name() const override {
    std::ifstream info("/proc/cpuinfo");
    for (std::string line; std::getline(info, line);) {
      const size_t colon = line.find(": ");
      if (line.starts_with("model name") && colon != line.npos) return line.substr(colon + 2);
    }
    return "CPU";
  }
  DeviceMemory physical_memory() const override { return host_memory(); }
  bool shares_host_memory() const override { return true; }

  Memory allocate_block(size_t bytes, Placement) override { return allocate_pages(bytes); }
  std::unique_ptr<VirtualRegion> reserve_region(Placement) override {
    return PageRegion::reserve();
  }
  Memory allocate_staging(size_t bytes) override {
    return Memory(static_cast<std::byte*>(std::aligned_alloc(128, bytes)),
                  [](std::byte* p) { std::free(p); });
  }

  void initialise(const RowsView& rows, const Init& init, Shard shard) override {
    cpu::initialise(rows, init, shard);
  }
  void fill(float* values, size_t count, float value) override { cpu::fill(values, count, value); }
  void clear(void* device, size_t bytes) override { memset(device, 0, bytes); }
  void copy(void* to, const void* from, size_t bytes, Placement) override {
    if (bytes) memcpy(to, from, bytes);
  }
  void rehash(const IndexView& from, const IndexView& to) override {
    for (const IndexCell& cell : std::span(from.cells, from.cell_count)) {
      if (cell.slot_plus_one) to.insert_cell(cell.key, cell.slot_plus_one);
    }
  }

  std::unique_ptr<Stream> make_stream(bool) override { return cpu::make_stream(); }
  std::unique_ptr<Searcher> make_searcher() override { return cpu::make_searcher(); }
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend() { return std::make_unique<CpuBackend>(); }

}  // namespace hotrows
