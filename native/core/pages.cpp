#include "core/pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <optional>

namespace hotrows {
namespace {

namespace fs = std::filesystem;

constexpr size_t kPage = 4096, kHugePage = size_t{2} << 20;

// The number that follows `key` in a file, or with no key the one that starts it.
std::optional<size_t> read_number(const fs::path& path, const std::string& key = "") {
  std::ifstream in(path);
  for (std::string word; !key.empty() && word != key && in >> word;) {
  }
  size_t value;
  return in >> value ? std::optional(value) : std::nullopt;
}

void apply_cgroup(const fs::path& group, const char* limit_file, const char* usage_file,
                  const char* cache_key, DeviceMemory& memory) {
  const auto limit = read_number(group / limit_file);
  if (!limit || *limit >= memory.total) return;
  size_t used = read_number(group / usage_file).value_or(0);
  used -= std::min(used, read_number(group / "memory.stat", cache_key).value_or(0));
  memory = {std::min(memory.free, *limit - std::min(used, *limit)), *limit};
}

}  // namespace

DeviceMemory host_memory() {
  constexpr size_t kUnknown = size_t{1} << 50;
  DeviceMemory memory{read_number("/proc/meminfo", "MemAvailable:").value_or(kUnknown) * 1024,
                      read_number("/proc/meminfo", "MemTotal:").value_or(kUnknown) * 1024};
  const fs::path root = "/sys/fs/cgroup";
  apply_cgroup(root / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
               "total_inactive_file", memory);
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    if (!line.starts_with("0::")) continue;
    // Any ancestor may hold the limit. The path starts with "/", which stands for the root.
    fs::path group = root;
    for (const fs::path& part : fs::path(line.substr(3))) {
      group /= part.relative_path();
      apply_cgroup(group, "memory.max", "memory.current", "inactive_file", memory);
    }
  }
  return memory;
}

bool host_has_room(size_t bytes) { return bytes + kHeadroom <= host_memory().free; }

Memory allocate_pages(size_t bytes) {
  if (!host_has_room(bytes)) return nullptr;
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return nullptr;
  // Random rows would otherwise miss the TLB every time.
  madvise(pages, bytes, MADV_HUGEPAGE);
  return Memory(static_cast<std::byte*>(pages), [bytes](std::byte* p) { munmap(p, bytes); });
}

std::unique_ptr<PageRegion> PageRegion::reserve() {
  const size_t limit = host_memory().total / kHugePage * kHugePage;
  void* mapping = mmap(nullptr, limit + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  return std::unique_ptr<PageRegion>(new PageRegion(static_cast<std::byte*>(mapping), limit));
}

PageRegion::PageRegion(std::byte* mapping, size_t limit)
    : Region(mapping + -reinterpret_cast<uintptr_t>(mapping) % kHugePage, limit, kHugePage),
      mapping_(mapping) {}

PageRegion::~PageRegion() { munmap(mapping_, limit + kHugePage); }

bool PageRegion::map(size_t at, size_t bytes) {
  if (mprotect(start + at, bytes, PROT_READ | PROT_WRITE)) return false;
  madvise(start + at, bytes, MADV_HUGEPAGE);
  // So that the memory is really the table's, and a write does not fault it in while reads wait.
  for (size_t page = 0; page < bytes; page += kPage) start[at + page] = {};
  return true;
}

void PageRegion::unmap(size_t at, size_t bytes) {
  madvise(start + at, bytes, MADV_DONTNEED);
  mprotect(start + at, bytes, PROT_NONE);
}

}  // namespace hotrows
