// The second half of a write: each row that it names changes once.
#pragma once

#include "cpu/write/prepare.h"

namespace hotrows::cpu {

void apply(const Step& step, Prepared& prepared);
void refill(const Refill& due);

}  // namespace hotrows::cpu
