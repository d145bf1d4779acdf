// The part of <dace/dace.h> that the kernels of library nodes need. The rest more than doubles nvcc's time.
#pragma once

#include <cstdio>
#include <stdexcept>

#define SHOAL_WITHOUT_COMPLEX  // see thrust/complex.h in this folder
#include <dace/types.h>
#include <dace/vector.h>
#include <dace/intset.h>
#include <dace/math.h>
#include <dace/pyinterop.h>
#include <dace/cuda/cudacommon.cuh>
