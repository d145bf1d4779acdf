// The NCCL transport (see transport.h). Its work goes into the program's stream; the host does not wait for it.
#pragma once

#include <nccl.h>

namespace shoal::ranks {

inline void check(ncclResult_t status) {
  if (status != ncclSuccess)
    throw std::runtime_error(std::string("NCCL failed: ") + ncclGetErrorString(status) + ": " +
                             ncclGetLastError(nullptr));
}

class Transport {
 public:
  static constexpr bool kOnGpu = true;

  Transport(int rank, int size, const void* unique_id, Stream stream) : rank_(rank), size_(size), stream_(stream) {
    ncclUniqueId id;
    std::memcpy(&id, unique_id, sizeof id);
    check(ncclCommInitRank(&comm_, size, id, rank));
  }

  ~Transport() { ncclCommAbort(comm_); }

  // NCCL's send blocks until it is received. So posted messages wait here and leave in one group with the next
  // receive, which is what lets every rank of a ring send first.
  void exchange(const Messages& sends, const Messages& recvs) {
    posted_.insert(posted_.end(), sends.begin(), sends.end());
    check(ncclGroupStart());
    for (const Message& m : posted_) check(ncclSend(m.block.data, m.block.bytes(), ncclChar, m.peer, comm_, stream_));
    for (const Message& m : recvs) check(ncclRecv(m.block.data, m.block.bytes(), ncclChar, m.peer, comm_, stream_));
    posted_.clear();
    check(ncclGroupEnd());
  }

  void post(const Message& message) { posted_.push_back(message); }
  void receive(const Message& message) { exchange({}, {message}); }

  // NCCL connects two ranks at their first message, and only if both group their messages alike. Sends and
  // receives that the user placed need not, so those programs connect every pair beforehand.
  void connect_all() {
    char* bytes = token_.reserve(size_);
    Messages sends, recvs;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      sends.push_back({peer, Block::bytes_at(bytes + rank_, 1, true)});
      recvs.push_back({peer, Block::bytes_at(bytes + peer, 1, true)});
    }
    exchange(sends, recvs);
    wait_for(stream_);
  }

  void flush() {
    if (!posted_.empty()) exchange({}, {});
  }

  void drain() {
    flush();
    wait_for(stream_);
    ncclResult_t status;
    check(ncclCommGetAsyncError(comm_, &status));
    check(status);
  }

  void barrier() {
    char* byte = token_.reserve(1);
    check(ncclAllReduce(byte, byte, 1, ncclChar, ncclMax, comm_, stream_));
    wait_for(stream_);
  }

  int64_t handle() const { return reinterpret_cast<int64_t>(comm_); }

 private:
  int rank_, size_;
  Stream stream_;
  ncclComm_t comm_;
  Messages posted_;
  Buffer token_{true};
};

}  // namespace shoal::ranks
