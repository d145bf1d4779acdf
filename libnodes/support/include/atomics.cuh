// Write-conflict resolutions that DaCe's reduction.h lacks on a GPU. Its product is not atomic there, so it loses
// factors, and the others compile only for the types that CUDA has an instruction for.
#pragma once

#include <dace/reduction.h>

namespace shoal {

// Not memcpy, which goes byte by byte for halves: ptxas 13.0 then converts a half's value in place of taking its bits.
template <class To, class From>
DACE_HDFI To with_bits_of(From from) {
  union Both {
    From from;
    To to;
  } both{from};
  return both.to;
}

// Replaces *target by resolve(*target, value), and gives what it replaced. A narrow element is swapped with its word.
template <class T, class Resolve>
DACE_HDFI T resolve_atomically(Resolve resolve, T* target, const T& value) {
  T old;
#ifdef __CUDA_ARCH__
  using Word = std::conditional_t<sizeof(T) == 8, unsigned long long, unsigned>;
  using Bits = std::conditional_t<sizeof(T) == 1, uint8_t, std::conditional_t<sizeof(T) == 2, uint16_t, Word>>;
  const unsigned offset = reinterpret_cast<uintptr_t>(target) % sizeof(Word), shift = 8 * offset;
  Word* word = reinterpret_cast<Word*>(reinterpret_cast<char*>(target) - offset);
  Word seen = *word, assumed;
  do {
    assumed = seen;
    const Bits before = assumed >> shift;
    old = with_bits_of<T>(before);
    const Bits after = with_bits_of<Bits>(T(resolve(old, value)));
    seen = atomicCAS(word, assumed, assumed ^ (Word(before ^ after) << shift));
  } while (seen != assumed);
#else
#pragma omp critical
  *target = resolve(old = *target, value);
#endif
  return old;
}

// No instruction swaps a complex128, so such elements share these locks.
static __device__ unsigned complex_locks[1024];

template <class T, class Resolve>
DACE_HDFI T resolve_under_lock(Resolve resolve, T* target, const T& value) {
  T old;
#ifdef __CUDA_ARCH__
  unsigned* lock = complex_locks + reinterpret_cast<uintptr_t>(target) / sizeof(T) % 1024;
  volatile auto* parts = reinterpret_cast<volatile typename T::value_type*>(target);
  for (bool is_done = false; !is_done;) {
    if (atomicCAS(lock, 0u, 1u)) continue;
    __threadfence();
    const typename T::value_type real = parts[0], imaginary = parts[1];
    const T result = resolve(old = T(real, imaginary), value);
    parts[0] = result.real(), parts[1] = result.imag();
    __threadfence();
    is_done = atomicExch(lock, 0u);
  }
#else
#pragma omp critical
  *target = resolve(old = *target, value);
#endif
  return old;
}

}  // namespace shoal

namespace dace {

#define SHOAL_FIXED(T, KIND, RESULT)                                            \
  template <>                                                                   \
  struct _wcr_fixed<ReductionType::KIND, T> {                                   \
    static DACE_HDFI T reduce_atomic(T* target, const T& value) {               \
      return shoal::resolve_atomically(_wcr_fixed(), target, value);            \
    }                                                                           \
    DACE_HDFI T operator()(const T& a, const T& b) const { return T(RESULT); }  \
  };

#define SHOAL_PRODUCT(T) SHOAL_FIXED(T, Product, a * b)

#define SHOAL_NUMBER(T)                                                         \
  SHOAL_PRODUCT(T)                                                              \
  SHOAL_FIXED(T, Min, b < a ? b : a)                                            \
  SHOAL_FIXED(T, Max, b > a ? b : a)                                            \
  template <>                                                                   \
  struct wcr_custom<T> {                                                        \
    template <class Resolve>                                                    \
    static DACE_HDFI T reduce_atomic(Resolve f, T* target, const T& value) {    \
      return shoal::resolve_atomically(f, target, value);                       \
    }                                                                           \
    template <class Resolve>                                                    \
    static DACE_HDFI T reduce(Resolve f, T* target, const T& value) {           \
      const T old = *target;                                                    \
      *target = f(old, value);                                                  \
      return old;                                                               \
    }                                                                           \
  };

#define SHOAL_INTEGER(T)                                                        \
  SHOAL_NUMBER(T)                                                               \
  SHOAL_FIXED(T, Bitwise_And, a & b)                                            \
  SHOAL_FIXED(T, Bitwise_Or, a | b)                                             \
  SHOAL_FIXED(T, Bitwise_Xor, a ^ b)                                            \
  SHOAL_FIXED(T, Logical_And, a && b)                                           \
  SHOAL_FIXED(T, Logical_Or, a || b)                                            \
  SHOAL_FIXED(T, Logical_Xor, a != b)

#define SHOAL_NARROW_INTEGER(T) SHOAL_INTEGER(T) SHOAL_FIXED(T, Sum, a + b)

#define SHOAL_COMPLEX(T)                                                        \
  template <>                                                                   \
  struct wcr_custom<T> {                                                        \
    template <class Resolve>                                                    \
    static DACE_HDFI T reduce_atomic(Resolve f, T* target, const T& value) {    \
      if constexpr (std::is_same_v<Resolve, _wcr_fixed<ReductionType::Sum, T>>) { \
        using Part = _wcr_fixed<ReductionType::Sum, T::value_type>;             \
        auto* parts = reinterpret_cast<T::value_type*>(target);                 \
        return T(Part::reduce_atomic(parts, value.real()), Part::reduce_atomic(parts + 1, value.imag())); \
      } else {                                                                  \
        return shoal::resolve_under_lock(f, target, value);                     \
      }                                                                         \
    }                                                                           \
    template <class Resolve>                                                    \
    static DACE_HDFI T reduce(Resolve f, T* target, const T& value) {           \
      const T old = *target;                                                    \
      *target = f(old, value);                                                  \
      return old;                                                               \
    }                                                                           \
  };

SHOAL_COMPLEX(complex64) SHOAL_COMPLEX(complex128)
SHOAL_PRODUCT(int32) SHOAL_PRODUCT(uint32) SHOAL_PRODUCT(float32) SHOAL_PRODUCT(float64)
SHOAL_NUMBER(float16) SHOAL_NUMBER(bfloat16)
SHOAL_INTEGER(int64) SHOAL_INTEGER(uint64)
SHOAL_NARROW_INTEGER(int16) SHOAL_NARROW_INTEGER(uint16) SHOAL_NARROW_INTEGER(int8) SHOAL_NARROW_INTEGER(uint8)
SHOAL_NARROW_INTEGER(bool_)

#undef SHOAL_FIXED
#undef SHOAL_COMPLEX
#undef SHOAL_PRODUCT
#undef SHOAL_NUMBER
#undef SHOAL_INTEGER
#undef SHOAL_NARROW_INTEGER

}  // namespace dace
