// This file copies whole tables to and from host memory, for scans, snapshots and restarts.
#pragma once

#include "request/job.h"

namespace hotrows {

// `TablePart` selects one of a table's arrays: its rows, its optimizer state or its key index.
enum class TablePart : uint8_t { kRows, kState, kIndex };

// Allocates host memory that the device can copy to at full speed. Returns null if the host has too
// little memory.
Memory allocate_for_copies(Backend& backend, size_t bytes);

// These copy bytes of one of a table's arrays, from offset `at`. No write to the table may run
// meanwhile. `download` throws Timeout at the deadline.
void download(Backend& backend, const Table& table, TablePart part, size_t at,
              std::span<std::byte> to, Clock::time_point deadline);
void upload(Backend& backend, const Table& table, TablePart part, size_t at,
            std::span<const std::byte> from);

// Returns the keys in a host copy of an index, ordered by slot, and the slot of each key.
std::pair<std::vector<int64_t>, std::vector<uint32_t>> list_keys(std::span<const IndexCell> cells,
                                                                 size_t slots_used);
// Sorts the strings, and returns the original position of each.
std::vector<uint32_t> sort_strings(StringList& strings);

// Inserts distinct keys into an empty table that has enough capacity. Key i gets slot i.
void insert_keys(Backend& backend, Table& table, std::span<const int64_t> keys,
                 const Checkpoint& checkpoint);
// Validates string keys and inserts them in the same way. `ends` gives each string's end in
// `bytes`.
void insert_strings(Backend& backend, Table& table, std::string_view bytes,
                    std::span<const int64_t> ends, const Checkpoint& checkpoint);

}  // namespace hotrows
