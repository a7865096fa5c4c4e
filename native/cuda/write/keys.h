// Changes to an index.
#pragma once

#include "cuda/write/prepare.h"

namespace hotrows::cuda {

// Starts the inserts and deletes of a wave. Afterwards each of its runs has a slot.
// `first_wave` says that no step has changed the tables since they were prepared against.
void change_keys(const Wave& wave, bool first_wave, const Prepared& prepared, cudaStream_t stream);
void rehash(const IndexView& from, const IndexView& to, cudaStream_t stream);
void load_key_kernels();

}  // namespace hotrows::cuda
