// What the CPU kernels of shoal::rows share.
#pragma once

#include "../common/staging.h"

namespace shoal::rows {

struct Plans {
  Scratch scratch;
};

}  // namespace shoal::rows
