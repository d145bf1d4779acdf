// Notes when each step of a program starts, for `shoal profile`.
//
// Each call appends a line to a file in SHOAL_TRACE_FOLDER: its rank, then each step's number and start in
// microseconds on the machine's monotonic clock. The number -1 ends the last step.
#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#ifdef WITH_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

namespace shoal::trace {
namespace {

struct Mark {
  int step;
  double time;
};

thread_local std::vector<Mark> marks;

inline double now() {
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline void mark(int step) { marks.push_back({step, now()}); }

inline void write(int rank) {
  const char* folder = std::getenv("SHOAL_TRACE_FOLDER");
  if (std::FILE* file = folder ? std::fopen((folder + ("/" + std::to_string(getpid()))).c_str(), "a") : nullptr) {
    std::fprintf(file, "%d", rank);
    for (const Mark& m : marks) std::fprintf(file, " %d %.3f", m.step, m.time);
    std::fputc('\n', file);
    std::fclose(file);
  }
  marks.clear();
}

#ifdef WITH_CUDA
thread_local std::vector<cudaEvent_t> events;

inline void mark(int step, const char* name, cudaStream_t stream) {
  // The GPU first waits for the host to queue the work, or small kernels would show the time to launch them.
  if (marks.empty()) cudaLaunchHostFunc(stream, [](void*) { usleep(5000); }, nullptr);
  else nvtxRangePop();
  if (step >= 0) nvtxRangePushA(name);
  if (events.size() == marks.size()) cudaEventCreate(&events.emplace_back());
  cudaEventRecord(events[marks.size()], stream);
  marks.push_back({step, 0});
}

// Call it once the stream has finished.
inline void read_events() {
  const double end = now();
  for (size_t n = 0; n < marks.size(); ++n) {
    float milliseconds = 0;
    cudaEventElapsedTime(&milliseconds, events[n], events[marks.size() - 1]);
    marks[n].time = end - 1e3 * milliseconds;
  }
}
#endif

}  // namespace
}  // namespace shoal::trace
