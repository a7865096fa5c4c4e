#include "request/request.h"

#include "base/errors.h"
#include "base/format.h"

namespace hotrows {

void reject_op_count() {
  throw InvalidRequest(concat("the request is over the limit of ", kMaxOps, " ops; split it"));
}

void reject_size(const char* what, double bytes, size_t limit) {
  throw InvalidRequest(
      concat("the ", what, " takes ", format_bytes(bytes), ", over the limit of ",
             format_bytes(limit), " by ", format_bytes(bytes - limit),
             "; send fewer ids at a time, or raise the server's --max-message-mib. "
             "load() and to_numpy() move whole tables of any size"));
}

}  // namespace hotrows
