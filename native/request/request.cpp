#include "request/request.h"

#include "base/errors.h"
#include "base/format.h"

namespace hotrows {

void refuse_op_count() {
  throw InvalidRequest(text("the request is over the limit of ", kMaxOps, " ops; split it"));
}

void refuse_size(const char* what, double bytes, size_t limit) {
  throw InvalidRequest(text("the ", what, " takes ", bytes_text(bytes), ", over the limit of ",
                            bytes_text(limit), " by ", bytes_text(bytes - limit),
                            "; send fewer ids at a time, or raise the server's --max-message-mib. "
                            "load() and to_numpy() move whole tables of any size"));
}

}  // namespace hotrows
