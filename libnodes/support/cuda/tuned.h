// Shoal's own kernels for convolutions of halves, as candidates beside the vendors'.
#pragma once

#include "tuning.h"

#pragma GCC visibility push(hidden)
namespace shoal::tuned {

// Both take two-dimensional windows, and operands that are gapless, channels-last and aligned to 16 bytes, with
// multiples of 8 channels and fewer than 2^31 elements.
void add_tiled(std::vector<Candidate>&, const Window&, const Options&, const Operands&);      // for one group
void add_depthwise(std::vector<Candidate>&, const Window&, const Options&, const Operands&);  // for one per channel

}  // namespace shoal::tuned
#pragma GCC visibility pop
