// What the CPU kernels of shoal::tiled keep between calls.
#pragma once

#include <memory>

#include "../common/staging.h"

namespace shoal::tiled {

struct Plans {
  PlanCache<std::shared_ptr<void>> weights;
  PlanCache<bool> are_bytes;  // whether quantized weights fit into int8
  Scratch scratch, steps;  // the latter is for recurrent layers, whose matmuls use the former
};

}  // namespace shoal::tiled
