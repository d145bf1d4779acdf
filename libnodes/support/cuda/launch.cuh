// What Shoal's own kernels share: launches that overlap the kernel before them, and the tensor cores' instructions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "../include/threads.h"
#include "../common/staging.h"
#include "tuning.h"

#define SHOAL_DEVICE __device__ __forceinline__

#pragma GCC visibility push(hidden)
namespace shoal {

// From Hopper on, the kernel may start while the one before it still runs. It must call `await_inputs` before it
// reads or writes any tensor. `cluster` blocks along z run together and can read each other's shared memory.
template <class Parameters>
void launch(void (*kernel)(Parameters), dim3 grid, int threads, size_t shared_bytes, cudaStream_t stream,
            const Parameters& parameters, unsigned cluster = 1) {
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {1, 1, cluster};
  const unsigned count = device_properties().major < 9 ? 0 : cluster > 1 ? 2 : 1;
  const cudaLaunchConfig_t config{grid, dim3(threads), shared_bytes, stream, attributes, count};
  check(cudaLaunchKernelEx(&config, kernel, parameters), "launching a kernel");
}

// Lets `kernel` use all the shared memory that a block can have, and says whether that is `bytes` or more.
template <class Kernel> bool allow_shared_memory(Kernel kernel, size_t bytes) {
  const size_t most = device_properties().sharedMemPerBlockOptin;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most), "reserving shared memory");
  return bytes <= most;
}

SHOAL_DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Allowed before `await_inputs`, since L2 never holds stale data.
SHOAL_DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

SHOAL_INLINE int ceil_div(int64_t a, int64_t b) { return int((a + b - 1) / b); }

// Divides numbers below 2^31 by multiplying.
struct Divisor {
  uint32_t value = 1, shift = 31, factor = 1u << 31;

  Divisor() = default;
  Divisor(int64_t given) : value(given) {
    while ((uint64_t(1) << (shift - 31)) < value) ++shift;
    factor = uint32_t(((uint64_t(1) << shift) + value - 1) / value);
  }

  // Takes the last digit, in base `value`, off `rest`.
  SHOAL_DEVICE int take(int& rest) const {
    const int all = rest;
    rest = int(uint64_t(uint32_t(all)) * factor >> shift);
    return all - rest * int(value);
  }
};

// Eight neighbours, which are 16 bytes of halves.
using Floats = Lanes<float, 8>;

template <class T> SHOAL_DEVICE uint32_t pack_pair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <class T> SHOAL_DEVICE uint4 pack(const Floats& v) {
  return {pack_pair<T>(v[0], v[1]), pack_pair<T>(v[2], v[3]), pack_pair<T>(v[4], v[5]), pack_pair<T>(v[6], v[7])};
}

template <class T> SHOAL_DEVICE Floats unpack(uint4 bits) {
  const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
  Floats v;
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    if constexpr (std::is_same_v<T, __half>) {
      const float2 pair = __half22float2(reinterpret_cast<const __half2&>(words[n]));
      v[2 * n] = pair.x, v[2 * n + 1] = pair.y;
    } else {
      v[2 * n] = __uint_as_float(words[n] << 16), v[2 * n + 1] = __uint_as_float(words[n] & 0xffff0000u);
    }
  }
  return v;
}

// Zeros, unless `valid`.
template <class T> SHOAL_DEVICE uint4 load_16_bytes(const T* address, bool valid) {
  return valid ? *reinterpret_cast<const uint4*>(address) : uint4{};
}

// An activation. Those that only clamp are inlined; the others would make each kernel many times longer.
struct Activator {
  Activation kind;
  float alpha, beta;

  Activator() = default;
  Activator(const Options& o) : kind(o.activation), alpha(o.alpha), beta(o.beta) {
    if (kind == Activation::none || kind == Activation::relu)
      alpha = kind == Activation::none ? -INFINITY : 0, beta = INFINITY, kind = Activation::clip;
  }

  static __device__ __noinline__ Floats curved(Floats v, Activation kind, float alpha) {
    const Options options{kind, alpha};
    if (kind == Activation::gelu) {
      SHOAL_EACH_LANE(8) v[_lane] = op::gelu(v[_lane]);
    } else {
      SHOAL_EACH_LANE(8) v[_lane] = activate(v[_lane], options);
    }
    return v;
  }

  SHOAL_DEVICE Floats operator()(Floats v) const {
    if (kind != Activation::clip) return curved(v, kind, alpha);
    SHOAL_EACH_LANE(8) v[_lane] = v[_lane] < alpha ? alpha : v[_lane];
    SHOAL_EACH_LANE(8) v[_lane] = v[_lane] > beta ? beta : v[_lane];
    return v;
  }
};

// The rest needs Ampere or later. On older GPUs it compiles to nothing, and is never launched.
#if __CUDA_ARCH__ >= 800
#define SHOAL_AMPERE(...) asm volatile(__VA_ARGS__)
#else
#define SHOAL_AMPERE(...)
#endif

// Starts to copy 16 bytes into shared memory, or zeros unless `valid`.
SHOAL_DEVICE void copy_async(uint32_t to, const void* from, bool valid) {
  SHOAL_AMPERE("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0) : "memory");
}
SHOAL_DEVICE void commit_copies() { SHOAL_AMPERE("cp.async.commit_group;" ::: "memory"); }
template <int left> SHOAL_DEVICE void await_copies() { SHOAL_AMPERE("cp.async.wait_group %0;" ::"n"(left) : "memory"); }

// Where a tile whose rows have `chunks` pieces of 16 bytes keeps one of them, so that eight rows use all banks.
template <int chunks> SHOAL_DEVICE uint32_t swizzled(int row, int chunk) { return (row * chunks + (chunk ^ (row & 7))) * 16; }

// Loads four 8x8 matrices. Lane 8 * m + r gives the address of row r of matrix m.
template <bool transposed = false> SHOAL_DEVICE void load_matrices(uint32_t (&m)[4], uint32_t row) {
  if constexpr (transposed) {
    SHOAL_AMPERE("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(row) : "memory");
  } else {
    SHOAL_AMPERE("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(row) : "memory");
  }
}

// sum (16x8) += a (16x16) times b (16x8). A lane holds columns 2 * (lane % 4) and the next, of rows lane / 4 and 8 on.
template <class T> SHOAL_DEVICE void multiply_add(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define SHOAL_MMA(type)                                                                                               \
  SHOAL_AMPERE("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "     \
               "{%8, %9}, {%0, %1, %2, %3};"                                                                          \
               : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                               \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    SHOAL_MMA("f16");
  } else {
    SHOAL_MMA("bf16");
  }
#undef SHOAL_MMA
}

}  // namespace shoal
#pragma GCC visibility pop
