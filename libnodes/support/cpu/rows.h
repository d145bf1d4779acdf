// What the CPU kernels of shoal::rows share.
#pragma once

#include "../common/staging.h"

namespace shoal::rows {

struct Plans {
  Scratch scratch;
};

inline Tensor floats(Tensor t) {
  t.type = Type::float32;
  return row_major(t);
}

}  // namespace shoal::rows
