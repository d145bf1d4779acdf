// Moves packed blocks between ranks. A build holds one transport: MPI, NCCL, or none for a single rank.
//
// Each has the same members:
//   kOnGpu                   where the blocks that it moves must lie
//   start(sends, recvs, ..)  all at once, so that no order can deadlock; both sides list their messages alike
//   finish()                 waits for those. If they were started `beside` the program, it may have run meanwhile.
//   post(message)            starts a send that nobody waits for; the block must live until `drain`
//   receive(message)         takes the oldest posted message of a peer
//   flush()                  lets posted messages travel before a collective
//   start_sum(...)           starts an allreduce that runs beside the program, until `finish_sums`
//   drain(), barrier(), handle(group)
#pragma once

#include <map>

#include "blocks.h"

namespace shoal::ranks {

struct Message {
  int peer;
  Block block;
};
using Messages = std::vector<Message>;

}  // namespace shoal::ranks

#if defined(SHOAL_NCCL)
#include "transport_nccl.h"
#elif defined(SHOAL_MPI)
#include "transport_mpi.h"
#else
namespace shoal::ranks {

// A single rank has no peer, so nothing reaches these.
struct Transport {
  static constexpr bool kOnGpu = false;
  Transport(int, int, const void*, Stream) {}
  void start(const Messages&, const Messages&, bool) {}
  void finish() {}
  void post(const Message&) {}
  void receive(const Message&) {}
  void connect_all() {}
  void flush() {}
  void start_sum(void*, int64_t, int64_t) {}
  void finish_sums() {}
  void drain() {}
  void barrier() {}
  int64_t handle(int) const { return 0; }
};

}  // namespace shoal::ranks
#endif
