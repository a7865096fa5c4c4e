// Host memory for tables.
#pragma once

#include "core/backend.h"

namespace hotrows::cpu {

// The smaller of the machine's room and the container's.
DeviceMemory host_memory();
// Null if it would not fit. Linux would grant it anyway, and kill the process on first use.
Memory allocate_pages(size_t bytes);

}  // namespace hotrows::cpu
