// What generated code calls to move data between ranks. It is kept light, because every program parses it.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace shoal {
namespace ranks {

using Indices = std::initializer_list<int64_t>;

// One rank's shard of an array, with its halo. Strides count elements.
struct Shard {
  int id;
  const char* name;
  const void* data;
  int64_t itemsize;
  bool on_gpu;
  bool persistent;
  Indices origin;
  Indices strides;
  Indices global_shape;
  Indices global_strides;
};

// Collects the boxes that one rank touches. Bounds are inclusive, as in a memlet.
struct Boxes {
  virtual void add(Indices first, Indices last) = 0;
};

enum class Action { fetch, start, launch, wait, prepare, publish, replicate, store };

void synchronize(Action action, const Shard& shard, void (*list)(void*, int64_t, Boxes&), void* closure);

// `list(rank, boxes)` gives the boxes of any rank, so every rank derives the same plan without a message.
template <class List>
void synchronize(Action action, const Shard& shard, List list) {
  synchronize(action, shard, [](void* f, int64_t rank, Boxes& boxes) { (*static_cast<List*>(f))(rank, boxes); }, &list);
}

// Bracket a collective, for the timeout and the traffic count. `enter` gives the communicator: that
// of all ranks, or that of the run of `group` ranks to which this one belongs.
int64_t enter(const char* name, int64_t elements, int64_t itemsize, int group);
void leave();

int this_rank();
int size();
int checked_rank(const char* name, int64_t rank);
// The same, as the communicator of `enter` numbers it.
int checked_root(const char* name, int64_t rank);
void check_parts(const char* name, int64_t parts, int64_t extent);

// GPU work of the program and of this library is ordered only by being in the same stream.
void check_stream(const void* stream);

void barrier();

// Sums `count` floats of `itemsize` bytes over all ranks, in place. They must lie in the transport's memory, and be
// left alone until `finish_sums`.
void start_sum(void* data, int64_t count, int64_t itemsize);
void finish_sums();

// `send` keeps a copy and returns at once. `data` is contiguous.
void send(const void* data, int64_t bytes, bool on_gpu, int64_t dest);
void recv(void* data, int64_t bytes, bool on_gpu, int64_t source);

}  // namespace ranks
}  // namespace shoal
