// What the CPU kernels of shoal::rows share.
#pragma once

#include "../common/staging.h"
#include "micro_kernel.h"

namespace shoal::rows {

struct Plans {
  Scratch scratch;
};

using tiled::at, tiled::fold_lanes, tiled::lanes, tiled::Vector;

constexpr auto larger = [](auto a, auto b) { return a > b ? a : b; };

}  // namespace shoal::rows
