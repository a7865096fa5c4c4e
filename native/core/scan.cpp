#include "core/scan.h"

#include <numeric>

#include "core/errors.h"
#include "core/pages.h"
#include "core/text.h"

namespace hotrows {
namespace {

// Copies are in pieces, so that the deadline is kept and lookups get their share of the bus.
constexpr size_t kPiece = size_t{16} << 20;

void keep(Clock::time_point deadline) {
  if (Clock::now() > deadline) {
    throw Timeout("the table was not copied in time; allow a longer timeout");
  }
}

void list_keys(Table& table, Backend& backend, Clock::time_point deadline, TableCopy& copy) {
  const IndexView& index = table.index();
  copy.keys.reserve(table.counts().size);
  copy.slots.reserve(table.counts().size);
  std::vector<Cell> cells;
  for (uint64_t at = 0; at < index.cell_count; at += cells.size()) {
    keep(deadline);
    cells.resize(std::min(kPiece / sizeof(Cell), index.cell_count - at));
    backend.copy(cells.data(), index.cells + at, cells.size() * sizeof(Cell), Placement::kDevice);
    for (const Cell& cell : cells) {
      if (!cell.tenant) continue;
      copy.slots.push_back(cell.tenant - 1);
      if (table.settings().string_keys) {
        copy.texts.add(*table.texts().find(cell.key));
      } else {
        copy.keys.push_back(cell.key);
      }
    }
  }
}

}  // namespace

TableCopy copy_table(Table& table, Backend& backend, Clock::time_point deadline) {
  TableCopy copy;
  copy.row_bytes = table.slots_used() * table.shape().row_bytes();
  // The index is a fair measure of what listing and sorting its keys takes.
  const size_t bytes = copy.row_bytes + table.counts().index_bytes + 2 * table.text_bytes();
  if (host_has_room(bytes)) copy.rows = allocate_pages(std::max<size_t>(copy.row_bytes, 1));
  if (!copy.rows) {
    throw OutOfMemory(text("the host has no room for a copy of table ", quote(table.name()), " (",
                           bytes_text(bytes), "); read it in parts with lookup"));
  }
  for (size_t at = 0; at < copy.row_bytes; at += kPiece) {
    keep(deadline);
    backend.copy(copy.rows.get() + at, table.rows().at(0) + at,
                 std::min(kPiece, copy.row_bytes - at), table.settings().placement);
  }
  if (table.keyed()) list_keys(table, backend, deadline, copy);
  return copy;
}

void sort_texts(TableCopy& copy) {
  std::vector<uint32_t> order(copy.texts.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](uint32_t i) { return copy.texts[i]; });
  Texts sorted;
  for (uint32_t& i : order) {
    sorted.add(copy.texts[i]);
    i = copy.slots[i];
  }
  copy.texts = std::move(sorted);
  copy.slots = std::move(order);
}

}  // namespace hotrows
