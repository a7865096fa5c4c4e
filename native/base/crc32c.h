// This header declares CRC-32C (Castagnoli), the checksum of everything on disk.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace hotrows {

uint32_t crc32c(std::span<const std::byte> data);
// Returns the checksum of two concatenated byte strings, given the checksum of each.
uint32_t join_crc32c(uint32_t first, uint32_t second, uint64_t second_bytes);

}  // namespace hotrows
