#include "memory/host_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <optional>

namespace hotrows {
namespace {

namespace fs = std::filesystem;

constexpr size_t kPage = 4096, kHugePage = size_t{2} << 20;
constexpr size_t kUnknown = size_t{1} << 50;

// Returns the number that follows `key` in a file or, with no key, the number that starts the file.
std::optional<size_t> read_number(const fs::path& path, const std::string& key = "") {
  std::ifstream in(path);
  for (std::string word; !key.empty() && word != key && in >> word;) {
  }
  size_t value;
  return in >> value ? std::optional(value) : std::nullopt;
}

// `CgroupFiles` names the files in which one version of cgroups keeps a group's memory limit and
// usage.
struct CgroupFiles {
  const char *folder, *limit, *usage;
  // These keys in memory.stat count memory that Linux frees rather than fail an allocation. That
  // includes the active page cache, where a file goes once it has been read twice, as tables are
  // during recovery.
  std::vector<const char*> reclaimable;
};

void apply_cgroup(const fs::path& group, const CgroupFiles& files, DeviceMemory& memory) {
  const auto limit = read_number(group / files.limit);
  // Cgroups v1 writes a huge number if there is no limit.
  if (!limit || *limit >= kUnknown) return;
  size_t used = read_number(group / files.usage).value_or(0);
  for (const char* key : files.reclaimable) {
    used -= std::min(used, read_number(group / "memory.stat", key).value_or(0));
  }
  memory = {std::min(memory.free, *limit - std::min(used, *limit)), std::min(memory.total, *limit)};
}

// Applies the limits of the cgroup in `line`, a line of /proc/self/cgroup of the form
// "number:controllers:path".
void apply_cgroups(const fs::path& root, const std::string& line, DeviceMemory& memory) {
  const CgroupFiles version_1{"sys/fs/cgroup/memory",
                              "memory.limit_in_bytes",
                              "memory.usage_in_bytes",
                              {"total_inactive_file", "total_active_file"}};
  const CgroupFiles version_2{"sys/fs/cgroup",
                              "memory.max",
                              "memory.current",
                              {"inactive_file", "active_file", "slab_reclaimable"}};
  const size_t start = line.find(':') + 1, end = line.find(':', start);
  const std::string controllers = line.substr(start, end - start);
  if (!controllers.empty() && controllers != "memory") return;
  const CgroupFiles& files = controllers.empty() ? version_2 : version_1;
  // Any ancestor may hold the limit. The path starts with "/", which stands for the top group.
  fs::path group = root / files.folder;
  for (const fs::path& part : fs::path(line.substr(end + 1))) {
    group /= part.relative_path();
    apply_cgroup(group, files, memory);
  }
}

}  // namespace

DeviceMemory host_memory(const std::string& root) {
  const fs::path meminfo = fs::path(root) / "proc/meminfo";
  DeviceMemory memory{read_number(meminfo, "MemAvailable:").value_or(kUnknown) * 1024,
                      read_number(meminfo, "MemTotal:").value_or(kUnknown) * 1024};
  std::ifstream groups(fs::path(root) / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) apply_cgroups(root, line, memory);
  return memory;
}

bool host_has_room(size_t bytes) { return bytes + kHeadroom <= host_memory().free; }

Memory allocate_pages(size_t bytes) {
  if (!host_has_room(bytes)) return nullptr;
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return nullptr;
  // Without huge pages, every read of a random row would miss the TLB.
  madvise(pages, bytes, MADV_HUGEPAGE);
  return Memory(static_cast<std::byte*>(pages), [bytes](std::byte* p) { munmap(p, bytes); });
}

std::unique_ptr<PageRegion> PageRegion::reserve(std::optional<size_t> bytes) {
  const size_t limit = round_up(bytes ? *bytes : host_memory().total, kHugePage);
  // A region of a known size is accessible from the start. Changing that for each chunk would wait
  // for other threads' page faults, and NVIDIA's driver would then wait too, with its lock held.
  const int access = bytes ? PROT_READ | PROT_WRITE : PROT_NONE;
  void* mapping = mmap(nullptr, limit + kHostChunk, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  madvise(mapping, limit + kHostChunk, MADV_DONTFORK);
  madvise(mapping, limit + kHostChunk, MADV_HUGEPAGE);
  return std::unique_ptr<PageRegion>(
      new PageRegion(static_cast<std::byte*>(mapping), limit, !bytes));
}

PageRegion::PageRegion(std::byte* mapping, size_t limit, bool grows)
    : VirtualRegion(mapping + -reinterpret_cast<uintptr_t>(mapping) % kHostChunk, limit, kHugePage,
                    kHostChunk),
      mapping_(mapping),
      grows_(grows) {}

PageRegion::~PageRegion() {
  if (!inherited()) munmap(mapping_, limit + kHostChunk);
}

bool PageRegion::map(size_t at, size_t bytes) {
  if (grows_ && mprotect(start + at, bytes, PROT_READ | PROT_WRITE)) return false;
  // Touch every page, so that the memory is committed here and a write does not take page faults
  // while reads wait for it.
  for (size_t page = 0; page < bytes; page += kPage) start[at + page] = {};
  return true;
}

void PageRegion::unmap(size_t at, size_t bytes) {
  if (inherited()) return;
  madvise(start + at, bytes, MADV_DONTNEED);
  if (grows_) mprotect(start + at, bytes, PROT_NONE);
}

}  // namespace hotrows
