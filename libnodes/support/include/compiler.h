// Works around faults of compilers.
#pragma once

// Follows a load under a condition. GCC before 14 vectorizes neighbouring loads of this kind with one load's mask for
// all of them, which gives wrong values. This keeps such a loop scalar.
#if defined(__GNUC__) && __GNUC__ < 14 && !defined(__clang__) && !defined(__CUDA_ARCH__)
#define SHOAL_CONDITIONAL_LOAD asm volatile("")
#else
#define SHOAL_CONDITIONAL_LOAD
#endif
