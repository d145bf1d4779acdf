// DaCe multiplies a complex number by an int only on the host. These are no templates, so they win over its own.
#pragma once

#include <dace/complex.h>

DACE_HDFI dace::complex64 operator*(const dace::complex64& z, const int& n) { return z * float(n); }
DACE_HDFI dace::complex64 operator*(const int& n, const dace::complex64& z) { return z * float(n); }
DACE_HDFI dace::complex128 operator*(const dace::complex128& z, const int& n) { return z * double(n); }
DACE_HDFI dace::complex128 operator*(const int& n, const dace::complex128& z) { return z * double(n); }
