// This file validates the ids, bags, weights and rows of an op as they are copied. Each check
// throws an InvalidRequest that names the first problem.
#pragma once

#include "request/job.h"

namespace hotrows {

// These two read integers of any dtype as int64.
int64_t integer_at(const Tensor& tensor, size_t index);
void copy_integers(const Tensor& from, int64_t* to);
// Copies 64-bit ids with non-temporal stores, because a GPU is slow to read data that is in the
// CPU's caches. `to` must be aligned to 16 bytes. Returns whether all ids are below `rows`.
bool stream_ids(const Tensor& from, int64_t* to, uint64_t rows);
// Validates a string key and returns its hash. `position` is the string's position among the op's
// ids, or is empty for the padding id.
int64_t hash_of_key(std::string_view string, std::optional<size_t> position);
// Validates the lengths of one column's bags, and returns their sum. It is a double because it may
// not fit in 64 bits.
double sum_of_lengths(const Tensor& lengths, uint32_t column, uint32_t bags);
void check_sum_of_lengths(double sum, size_t ids);
// Validates an op's lengths or offsets, and writes the offset of each bag to `offsets`.
void copy_offsets(const OpRequest& request, const Op& op, uint32_t* offsets);

std::string format_key(int64_t key, bool is_unsigned);

// Checks that the ids are in range, if the table is dense and the op does not skip absent ids.
void check_ids(const Op& op, const int64_t* ids);
// Returns the index of the first of a write's `count` values that the op may not write, or `count`.
size_t first_invalid_value(const Op& op, const void* values, size_t count);
[[noreturn]] void reject_value(const Op& op, const void* values, size_t at);
void check_weights(const Op& op, const float* weights);
// Returns the index of the first value that is not finite, or `count` if all are finite.
size_t first_infinite(const void* values, DType dtype, size_t count);

}  // namespace hotrows
