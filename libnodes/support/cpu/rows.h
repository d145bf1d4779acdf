// What the CPU kernels of shoal::rows share.
#pragma once

#include "../common/staging.h"
#include "micro_kernel.h"

namespace shoal::rows {

struct Plans {
  Scratch scratch;
};

using tiled::at, tiled::lanes, tiled::Vector;

template <int count> using Floats [[gnu::vector_size(count * sizeof(float))]] = float;

template <int count = lanes, class Fold> float fold_lanes(Floats<count> v, Fold fold) {
  if constexpr (count == 2) return fold(v[0], v[1]);
  else {
    Floats<count / 2> halves[2];
    std::memcpy(halves, &v, sizeof v);
    return fold_lanes<count / 2>(fold(halves[0], halves[1]), fold);
  }
}

constexpr auto larger = [](auto a, auto b) { return a > b ? a : b; };

}  // namespace shoal::rows
