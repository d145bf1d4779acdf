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

  // Notes messages for the next exchange. Both ends of each must list them in the same order.
  void queue(const char* array, const Messages& sends, const Messages& recvs) {
    if (sends.empty() && recvs.empty()) return;
    array_ = array;
    sends_.insert(sends_.end(), sends.begin(), sends.end());
    recvs_.insert(recvs_.end(), recvs.begin(), recvs.end());
    for (const Message& message : sends) status.bytes_sent += message.block.bytes();
  }

  // Lets the queued messages travel beside the program, unless it is about to wait for them.
  void launch(bool beside = true) {
    if (sends_.empty() && recvs_.empty()) return;
    int64_t bytes = 0;
    for (Messages* side : {&sends_, &recvs_}) bytes += arrange(*side, nullptr).bytes;
    char* room = staging_.reserve(bytes + 1);
    const Packing leaving = arrange(sends_, room);
    arriving_ = arrange(recvs_, room + leaving.bytes);
    for (const auto& [block, packed] : leaving.copies) copy(packed, block, stream);
    sends_.clear(), recvs_.clear();
    enter("an exchange of ", array_);
    transport.start(leaving.messages, arriving_.messages, beside);
    leave();
    is_travelling_ = true;
  }

  void complete() {
    launch(false);
    if (!std::exchange(is_travelling_, false)) return;
    enter("an exchange of ", array_);
    transport.finish();
    leave();
    for (const auto& [block, packed] : arriving_.copies) copy(block, packed, stream);
  }

  void exchange(const char* array, const Messages& sends, const Messages& recvs) { queue(array, sends, recvs), complete(); }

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
  struct Packing {
    Messages messages;
    std::vector<std::pair<Block, Block>> copies;  // a block, and its packed twin
    int64_t bytes = 0;
  };

  // The small blocks of one peer make one message. Those, and any that the transport cannot move where they lie, are
  // packed into `room`.
  static Packing arrange(Messages& given, char* room) {
    const auto group = [](const Message& m) { return std::pair(m.peer, m.block.bytes() > kLargestJoined); };
    const auto by_group = [&](const Message& a, const Message& b) { return group(a) < group(b); };
    if (!std::is_sorted(given.begin(), given.end(), by_group)) std::stable_sort(given.begin(), given.end(), by_group);
    Packing result;
    for (auto first = given.begin(), end = first; first != given.end(); first = end) {
      end = group(*first).second ? first + 1 : std::upper_bound(first, given.end(), *first, by_group);
      if (end == first + 1 && !staging_bytes(first->block)) {
        if (room) result.messages.push_back(*first);
        continue;
      }
      const int64_t start = result.bytes;
      for (auto part = first; part != end; result.bytes += part++->block.bytes())
        if (room) result.copies.push_back({part->block, part->block.packed_at(room + result.bytes, Transport::kOnGpu)});
      if (room) result.messages.push_back({first->peer, Block::bytes_at(room + start, result.bytes - start, Transport::kOnGpu)});
      result.bytes = (result.bytes + 255) / 256 * 256;
    }
    return result;
  }

  static int64_t staging_bytes(const Block& block) {
    return block.on_gpu == Transport::kOnGpu && block.packed() ? 0 : (block.bytes() + 255) / 256 * 256;
  }

  static constexpr int64_t kLargestJoined = 1 << 16;

  const char* array_ = "";
  Messages sends_, recvs_;
  Packing arriving_;
  bool is_travelling_ = false;
  Buffer staging_{Transport::kOnGpu};
  std::list<Buffer> kept_;
  std::list<Block> to_self_;
};

}  // namespace shoal::ranks
