// Moves whole tables between the host and wherever they are, for scans, snapshots and restarts.
#pragma once

#include "request/job.h"

namespace hotrows {

enum class TablePart : uint8_t { kRows, kState, kIndex };

// Host memory that a device copies to at full speed. Null if the host has no room.
Memory allocate_for_copies(Backend& backend, size_t bytes);

// Both need writes to the table held back. `at` is in bytes. The first throws Timeout.
void download(Backend& backend, const Table& table, TablePart part, size_t at,
              std::span<std::byte> to, Clock::time_point deadline);
void upload(Backend& backend, const Table& table, TablePart part, size_t at,
            std::span<const std::byte> from);

// The keys in a copy of an index, in the order of their slots, and those slots.
std::pair<std::vector<int64_t>, std::vector<uint32_t>> list_keys(std::span<const IndexCell> cells,
                                                                 size_t slots_used);
// Puts the texts in order, and returns where each was.
std::vector<uint32_t> sort_strings(StringList& strings);

// Gives slot i to key i, in an empty table that has room. The keys must be distinct.
void insert_keys(Backend& backend, Table& table, std::span<const int64_t> keys);
// The same for strings, which it checks.
void insert_strings(Backend& backend, Table& table, std::string_view bytes,
                    std::span<const int64_t> ends);

}  // namespace hotrows
