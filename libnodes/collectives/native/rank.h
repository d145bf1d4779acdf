// One rank's end of the communication: messages of any layout, and the counters that the launcher watches.
#pragma once

#include <atomic>
#include <cstdio>
#include <list>

#include "transport.h"

namespace shoal::ranks {

constexpr int kCountedArrays = 512;

// Shared with the launcher, which reads it as `Status` in shoal/_runtime/ranks/watch.py.
struct Status {
  std::atomic<int64_t> entered, left, bytes_sent;
  char waiting_in[96];
  int64_t sent_by_array[kCountedArrays];
};

class Rank {
 public:
  Rank(int index, int size, const void* unique_id, Stream stream, Status* status)
      : index(index), size(size), stream(stream), status(*status), transport(index, size, unique_id, stream) {}

  void enter(const char* what, const char* array = "") {
    std::snprintf(status.waiting_in, sizeof status.waiting_in, "%s%s", what, array);
    ++status.entered;
  }

  void leave() {
#ifdef SHOAL_NCCL
    check(cudaLaunchHostFunc(stream, [](void* s) { ++static_cast<Status*>(s)->left; }, &status));
#else
    ++status.left;
#endif
  }

  void barrier() {
    enter("a barrier");
    transport.flush();
    transport.barrier();
    leave();
  }

  // Blocks that the transport cannot move where they lie go through a packed copy.
  void exchange(const char* array, Messages sends, const Messages& recvs) {
    if (sends.empty() && recvs.empty()) return;
    int64_t bytes = 0;
    for (const Message& message : sends) bytes += staging_bytes(message.block);
    for (const Message& message : recvs) bytes += staging_bytes(message.block);
    char* next = staging_.reserve(bytes);
    auto stage = [&](const Block& block) {
      const int64_t needed = staging_bytes(block);
      return needed ? block.packed_at(std::exchange(next, next + needed), Transport::kOnGpu) : block;
    };

    for (Message& message : sends) {
      const Block staged = stage(message.block);
      if (staged.data != message.block.data) copy(staged, message.block, stream);
      message.block = staged;
      status.bytes_sent += staged.bytes();
    }
    Messages arrivals = recvs;
    for (Message& message : arrivals) message.block = stage(message.block);
    enter("an exchange of ", array);
    transport.exchange(sends, arrivals);
    leave();
    for (size_t i = 0; i < recvs.size(); ++i)
      if (arrivals[i].block.data != recvs[i].block.data) copy(recvs[i].block, arrivals[i].block, stream);
  }

  void send(const Block& block, int dest) {
    if (block.bytes() == 0) return;
    const Block kept = kept_.emplace_back(Transport::kOnGpu).shaped_like(block);
    copy(kept, block, stream);
    if (dest == index) return to_self_.push_back(kept);
    status.bytes_sent += kept.bytes();
    transport.post({dest, kept});
  }

  void recv(const Block& block, int source) {
    if (block.bytes() == 0) return;
    if (source == index) {
      if (to_self_.empty() || to_self_.front().bytes() != block.bytes())
        throw std::runtime_error("recv waits for a message from its own rank, which sent none of that size");
      copy(block, to_self_.front(), stream);
      return to_self_.pop_front();
    }
    const Block staged = staging_bytes(block) ? staging_.shaped_like(block) : block;
    enter("recv");
    transport.receive({source, staged});
    leave();
    if (staged.data != block.data) copy(block, staged, stream);
  }

  // Waits until every posted message has left, and frees the copies.
  void drain() {
    const bool posted = !kept_.empty();
    if (posted) enter("send");
    transport.drain();
    if (posted) leave();
    wait_for(stream);
    to_self_.clear();
    kept_.clear();
  }

  const int index, size;
  const Stream stream;
  Status& status;
  Transport transport;

 private:
  static int64_t staging_bytes(const Block& block) {
    return block.on_gpu == Transport::kOnGpu && block.packed() ? 0 : (block.bytes() + 255) / 256 * 256;
  }

  Buffer staging_{Transport::kOnGpu};
  std::list<Buffer> kept_;
  std::list<Block> to_self_;
};

}  // namespace shoal::ranks
