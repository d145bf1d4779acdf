// Stands in front of Thrust's header, which <dace/types.h> includes, and which takes a third of nvcc's time.
// Library nodes have no complex numbers, so declarations are enough for them.
#pragma once

#ifdef SHOAL_WITHOUT_COMPLEX
namespace thrust {
template <class T> struct complex;
template <class T> complex<T> pow(const complex<T>&, const complex<T>&);
template <class T> complex<T> exp(const complex<T>&);
template <class T> complex<T> conj(const complex<T>&);
}  // namespace thrust
#else
#include_next <thrust/complex.h>
#endif
