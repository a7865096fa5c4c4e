// Checks of an op's values, in host memory. Each throws InvalidRequest, naming the first bad one.
#pragma once

#include "request/job.h"

namespace hotrows {

// Both widen integers of any dtype.
int64_t integer_at(const Tensor& tensor, size_t index);
void copy_integers(const Tensor& from, int64_t* to);
// As `copy_integers`, of 64-bit ids and past the processor's caches, which a GPU is slow to read
// from. `to` is aligned. Returns whether all are below `rows`.
bool stream_ids(const Tensor& from, int64_t* to, uint64_t rows);
// Checks the string at a position among an op's ids or, with none, its padding. Returns its hash.
int64_t hash_of_key(std::string_view string, std::optional<size_t> position);
// Writes the offsets of an op that has lengths or offsets.
void copy_offsets(const OpRequest& request, const Selection& selection, uint32_t* offsets);

std::string format_key(int64_t key, bool is_unsigned);

// For a dense table.
void check_ids(const Op& op, const int64_t* ids);
void check_values(const Op& op, const void* values);
void check_weights(const Op& op, const float* weights);
// Returns `count` if all are finite.
size_t first_infinite(const void* values, DType dtype, size_t count);

}  // namespace hotrows
