// The messages of Search, by the field numbers of proto/hotrows/v1/hotrows.proto.
#pragma once

#include "search/search.h"
#include "wire/protobuf.h"

namespace hotrows {

// The request's tensors point into `message`.
SearchRequest parse_search(protobuf::Bytes message, size_t max_bytes);
// A SearchReply.
void write_neighbours(const Neighbours& found, protobuf::Writer& out);

}  // namespace hotrows
