#include "table/key_index.h"

namespace hotrows {
namespace {

constexpr uint64_t kMinCells = 64;

// The load factor is at most 0.6 and, after growth, at least 0.4, so a key takes 31 to 46 bytes.
uint64_t room_in(uint64_t cells) { return cells * 3 / 5; }

// Returns the smallest sufficient cell count that is a power of two or 1.5 times a power of two.
uint64_t cells_for(uint64_t keys) {
  for (uint64_t cells = kMinCells;; cells *= 2) {
    if (room_in(cells) >= keys) return cells;
    if (room_in(cells / 2 * 3) >= keys) return cells / 2 * 3;
  }
}

}  // namespace

KeyIndex::KeyIndex(Backend& backend) : backend_(backend), salt_(random_salt()) {}

KeyIndex::Storage KeyIndex::lay_out(uint64_t keys, BumpAllocator block) {
  Storage storage;
  storage.view.cell_count = cells_for(keys);
  storage.room = room_in(storage.view.cell_count);
  storage.view.cells = block.take<IndexCell>(storage.view.cell_count);
  storage.view.free_slots = block.take<uint32_t>(storage.room);
  storage.view.size = block.take<uint32_t>(1);
  storage.bytes = block.used();
  return storage;
}

size_t KeyIndex::bytes_for(uint64_t keys) { return lay_out(keys, BumpAllocator()).bytes; }

bool KeyIndex::stage(uint64_t keys, const Checkpoint& checkpoint) {
  if (keys <= current_.room) return true;
  Memory block = backend_.allocate(bytes_for(keys), Placement::kDevice);
  if (!block) return false;
  other_ = lay_out(keys, BumpAllocator(block.get()));
  other_.block = std::move(block);
  other_.view.salt = salt_;
  backend_.clear(other_.block.get(), other_.bytes);
  if (!current_.block) return true;
  const IndexView &from = current_.view, &to = other_.view;
  backend_.copy(to.free_slots, from.free_slots, current_.room * sizeof *to.free_slots,
                Placement::kDevice);
  backend_.copy(to.size, from.size, sizeof *to.size, Placement::kDevice);
  // Moving a key costs about as much as reading a few cache lines.
  const size_t step = backend_.costs().slice_bytes / 256;
  for (size_t at = 0; at < from.cell_count; at += step) {
    checkpoint();
    backend_.rehash({.cells = from.cells + at, .cell_count = std::min(step, from.cell_count - at)},
                    to);
  }
  return true;
}

void KeyIndex::commit() {
  if (other_.room > current_.room) std::swap(current_, other_);
}

}  // namespace hotrows
