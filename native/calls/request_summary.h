// This file describes a serialised request for the log, without its keys or its values.
#pragma once

#include "calls/message.h"

namespace hotrows {

// Returns what a request names and how large it is, as in " tables='a','b' ops=2 ids=64".
//
// This does not use the request's parser, for three reasons. It never reads the contents of a
// tensor or a padding key, so they cannot reach the log. It also describes the valid start of an
// invalid request. And it reads a bounded number of fields, so an I/O thread may call it.
std::string summarise_request(Method method, protobuf::Bytes message);

}  // namespace hotrows
