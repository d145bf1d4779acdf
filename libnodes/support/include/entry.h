// The C interface of a built program. Each function gives null, or the message of what went wrong.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

#include "family.h"
#include "heap.h"

namespace shoal {

// An argument's slot, which converts to whatever type the parameter has.
struct Address {
  void* slot;
  template <class T> operator T*() const { return reinterpret_cast<T*>(slot); }
};
struct Value {
  void* slot;
  template <class T> operator T() const { return *static_cast<T*>(slot); }
};

template <class Body> const char* guarded(Body body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

#ifdef WITH_CUDA
inline void check_gpu(int status) {
  if (status) throw std::runtime_error(cudaGetErrorString(cudaError_t(status)));
}
#endif

}  // namespace shoal

#define SHOAL_FUNCTION(signature, ...) \
  extern "C" const char* signature { return shoal::guarded([&] { __VA_ARGS__; }); }

#define SHOAL_START(...)                                                                                 \
  SHOAL_FUNCTION(shoal_start(void** state, void** slots, uintptr_t family), shoal::family = family;     \
                 if (!(*state = __VA_ARGS__)) throw std::runtime_error("the program could not be initialized"); \
                 shoal::heap.count_states(1))
#define SHOAL_PLACE(...) SHOAL_FUNCTION(shoal_place(void* state, void** addresses), __VA_ARGS__)
#define SHOAL_SWAP(...) SHOAL_FUNCTION(shoal_swap(void* state, void* other, intptr_t which), __VA_ARGS__)
#define SHOAL_RUN(...) SHOAL_FUNCTION(shoal_run(void* state, void** slots, void* stream), __VA_ARGS__)
#define SHOAL_STOP(...) SHOAL_FUNCTION(shoal_stop(void* state), __VA_ARGS__; shoal::heap.count_states(-1))

#define SHOAL_DECLARE_CUDA(State)                                   \
  extern "C" void __dace_gpu_set_all_streams(State*, cudaStream_t); \
  extern "C" int __dace_gpu_last_error(State*);
