#include "engine/table_transfer.h"

#include <numeric>

#include "base/errors.h"
#include "base/format.h"
#include "memory/host_memory.h"
#include "request/validate_values.h"

namespace hotrows {
namespace {

// Memory is copied in chunks, so that lookups get their share of the driver and the bus.
constexpr size_t kChunk = size_t{16} << 20;

// A `PartMemory` is an address within a table, and says whether that is host or device memory.
struct PartMemory {
  std::byte* data;
  Placement placement;
};

PartMemory locate(const Table& table, TablePart part, size_t at, size_t bytes) {
  const TableCounters& counts = table.counts();
  const auto within = [&](void* data, size_t size) {
    if (at > size || bytes > size - at) throw std::out_of_range("past the end of a table");
    return static_cast<std::byte*>(data) + at;
  };
  if (part == TablePart::kIndex) {
    return {within(table.index().cells, table.index().cell_count * sizeof(IndexCell)),
            Placement::kDevice};
  }
  return {part == TablePart::kRows ? within(table.rows().data, counts.row_bytes)
                                   : within(table.state().data, counts.state_bytes),
          table.settings().placement};
}

}  // namespace

Memory allocate_for_copies(Backend& backend, size_t bytes) {
  if (auto region = bytes > kChunk ? backend.reserve(Placement::kHost, bytes) : nullptr) {
    if (Memory mapped = map_in_parallel(std::move(region), bytes)) return mapped;
  }
  Memory pages = allocate_pages(std::max<size_t>(bytes, 1));
  // Touching the pages here avoids page faults during the copy, when writes are blocked.
  if (pages) memset(pages.get(), 0, bytes);
  return pages;
}

void download(Backend& backend, const Table& table, TablePart part, size_t at,
              std::span<std::byte> to, Clock::time_point deadline) {
  const auto [from, placement] = locate(table, part, at, to.size());
  for (size_t done = 0; done < to.size(); done += kChunk) {
    if (Clock::now() > deadline) {
      throw Timeout("the table was not copied in time; allow a longer timeout");
    }
    backend.copy(&to[done], from + done, std::min(kChunk, to.size() - done), placement);
  }
}

void upload(Backend& backend, const Table& table, TablePart part, size_t at,
            std::span<const std::byte> from) {
  const auto [to, placement] = locate(table, part, at, from.size());
  for (size_t done = 0; done < from.size(); done += kChunk) {
    backend.copy(to + done, &from[done], std::min(kChunk, from.size() - done), placement);
  }
}

std::pair<std::vector<int64_t>, std::vector<uint32_t>> list_keys(std::span<const IndexCell> cells,
                                                                 size_t slots_used) {
  // Cells are not ordered by slot, so without prefetching each store to `keys` would miss the
  // cache.
  constexpr size_t kPrefetchDistance = 32;
  std::vector<int64_t> keys(slots_used);
  std::vector<bool> taken(slots_used);
  for (size_t i = 0; i < cells.size(); ++i) {
    const uint32_t later = cells[std::min(i + kPrefetchDistance, cells.size() - 1)].slot_plus_one;
    __builtin_prefetch(keys.data() + later - (later > 0), /*write=*/1);
    if (!cells[i].slot_plus_one) continue;
    keys.at(cells[i].slot_plus_one - 1) = cells[i].key;
    taken[cells[i].slot_plus_one - 1] = true;
  }
  std::vector<uint32_t> slots;
  slots.reserve(slots_used);
  for (size_t slot = 0; slot < slots_used; ++slot) {
    if (!taken[slot]) continue;
    keys[slots.size()] = keys[slot];
    slots.push_back(slot);
  }
  keys.resize(slots.size());
  return {std::move(keys), std::move(slots)};
}

std::vector<uint32_t> sort_strings(StringList& strings) {
  std::vector<uint32_t> order(strings.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](uint32_t i) { return strings[i]; });
  StringList sorted;
  for (uint32_t i : order) sorted.add(strings[i]);
  strings = std::move(sorted);
  return order;
}

void insert_keys(Backend& backend, Table& table, std::span<const int64_t> keys,
                 const Checkpoint& checkpoint) {
  if (!table.keyed() || table.counts().size || table.lacks({.new_keys = keys.size()})) {
    throw std::logic_error("the table is not ready for its keys");
  }
  if (keys.empty()) return;
  // `rehash` accepts any array of cells as its source, so the keys are passed to it as plain lists.
  const size_t chunk_keys = std::min(keys.size(), kChunk / sizeof(IndexCell));
  const Memory block =
      backend.require_staging((chunk_keys * sizeof(IndexCell) + 127) / 128 * 128,
                              "placing a table's keys", "drop a table that is in host memory");
  IndexView listed{.cells = reinterpret_cast<IndexCell*>(block.get())};
  for (size_t at = 0; at < keys.size(); at += chunk_keys) {
    checkpoint();
    listed.cell_count = std::min(chunk_keys, keys.size() - at);
    for (size_t i = 0; i < listed.cell_count; ++i) {
      listed.cells[i] = {keys[at + i], static_cast<uint32_t>(at + i + 1), 0};
    }
    backend.rehash(listed, table.index());
  }
  const uint32_t size = keys.size();
  backend.copy(table.index().size, &size, sizeof size, Placement::kDevice);
  table.set_size(size);
}

void insert_strings(Backend& backend, Table& table, std::string_view bytes,
                    std::span<const int64_t> ends, const Checkpoint& checkpoint) {
  constexpr size_t kStringsPerChunk = 1 << 16;
  std::vector<int64_t> keys(ends.size(), KeyDictionary::kAbsent);
  for (size_t first = 0; first < ends.size(); first += kStringsPerChunk) {
    checkpoint();
    StringList strings;
    std::vector<int64_t> hashes;
    for (size_t i = first; i < std::min(first + kStringsPerChunk, ends.size()); ++i) {
      const size_t start = i ? ends[i - 1] : 0;
      strings.add(bytes.substr(start, ends[i] - start));
      hashes.push_back(hash_of_key(strings[i - first], i));
    }
    std::vector<uint32_t> added;
    table.dictionary().add(strings, hashes.data(), &keys[first], added);
    if (added.size() == strings.size()) continue;
    size_t duplicate = 0;
    while (duplicate < added.size() && added[duplicate] == duplicate) ++duplicate;
    throw InvalidRequest(concat("key ", quote(strings[duplicate]), " at position ",
                                first + duplicate, " comes twice"),
                         {.table = table.name(), .position = first + duplicate});
  }
  insert_keys(backend, table, keys, checkpoint);
}

}  // namespace hotrows
