// The MPI transport (see transport.h). It moves host memory only, so it needs no GPU-aware MPI.
#pragma once

#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>

namespace shoal::ranks {

class Transport {
 public:
  static constexpr bool kOnGpu = false;

  Transport(int rank, int size, const void*, Stream) : rank_(rank) {
    int started, provided, actual_rank, actual_size;
    MPI_Initialized(&started);
    // Ranks that rehearse side by side are threads of one process.
    if (!started) MPI_Init_thread(nullptr, nullptr, size == 1 ? MPI_THREAD_MULTIPLE : MPI_THREAD_FUNNELED, &provided);
    // A communicator of our own keeps the user's messages apart. Its errors stay fatal, because the code of
    // DaCe's collectives reads no return value.
    MPI_Comm_dup(MPI_COMM_WORLD, &comm_);
    MPI_Comm_set_errhandler(comm_, MPI_ERRORS_ARE_FATAL);
    MPI_Comm_rank(comm_, &actual_rank);
    MPI_Comm_size(comm_, &actual_size);
    if (actual_rank != rank || actual_size != size)
      throw std::runtime_error("MPI sees " + std::to_string(actual_size) + " ranks where " + std::to_string(size) +
                               " were started. Put the mpicc and mpiexec of one MPI first on PATH.");
    MPI_Barrier(comm_);
  }

  ~Transport() {
    int finished;
    MPI_Finalized(&finished);
    if (finished) return;
    for (auto& [size, group] : groups_) MPI_Comm_free(&group);
    MPI_Comm_free(&comm_);
  }

  void start(const Messages& sends, const Messages& recvs, bool beside) {
    for (const Message& message : recvs) start(MPI_Irecv, message, kExchange, requests_);
    for (const Message& message : sends) start(MPI_Isend, message, kExchange, requests_);
    int finished;  // an MPI with no progress thread begins a long transfer only inside its calls
    if (beside) MPI_Testall(int(requests_.size()), requests_.data(), &finished, MPI_STATUSES_IGNORE);
  }

  void finish() { finish(requests_); }

  void post(const Message& message) { start(MPI_Isend, message, kPosted, posted_); }

  void receive(const Message& message) {
    const int64_t bytes = message.block.bytes();
    for (int64_t done = 0; done < bytes; done += kChunk) {
      const int expected = std::min(kChunk, bytes - done);
      int sent;
      MPI_Status status;
      MPI_Probe(message.peer, kPosted, comm_, &status);
      MPI_Get_count(&status, MPI_BYTE, &sent);
      if (sent != expected)
        throw std::runtime_error("recv expects " + std::to_string(bytes) + " bytes, but rank " +
                                 std::to_string(message.peer) + " sent " + std::to_string(done + sent) +
                                 ". Give send and recv arrays of one shape and type.");
      MPI_Recv(message.block.data + done, expected, MPI_BYTE, message.peer, kPosted, comm_, MPI_STATUS_IGNORE);
    }
  }

  void start_sum(void* data, int64_t count, int64_t itemsize) {
    for (int64_t done = 0; done < count; done += kChunk)
      MPI_Iallreduce(MPI_IN_PLACE, static_cast<char*>(data) + done * itemsize, int(std::min(kChunk, count - done)),
                     itemsize == 8 ? MPI_DOUBLE : MPI_FLOAT, MPI_SUM, comm_, &sums_.emplace_back());
    int finished;  // an MPI with no progress thread moves the earlier sums only inside its calls
    for (MPI_Request& request : sums_) MPI_Test(&request, &finished, MPI_STATUS_IGNORE);
  }

  void finish_sums() { finish(sums_); }
  void connect_all() {}
  void flush() {}
  void drain() { finish(posted_); }
  void barrier() { MPI_Barrier(comm_); }

  int64_t handle(int group) {
    if (group == 0) return (int64_t)comm_;
    if (!groups_.contains(group)) MPI_Comm_split(comm_, rank_ / group, rank_, &groups_[group]);
    return (int64_t)groups_[group];
  }

 private:
  enum Tag { kExchange, kPosted };
  static constexpr int64_t kChunk = int64_t(1) << 30;  // MPI counts in int

  template <class Call>
  void start(Call call, const Message& message, Tag tag, std::vector<MPI_Request>& requests) {
    const int64_t bytes = message.block.bytes();
    for (int64_t done = 0; done < bytes; done += kChunk)
      call(message.block.data + done, int(std::min(kChunk, bytes - done)), MPI_BYTE, message.peer, tag, comm_,
           &requests.emplace_back());
  }

  static void finish(std::vector<MPI_Request>& requests) {
    for (MPI_Request& request : requests) MPI_Wait(&request, MPI_STATUS_IGNORE);
    requests.clear();
  }

  int rank_;
  MPI_Comm comm_;
  std::map<int, MPI_Comm> groups_;
  std::vector<MPI_Request> requests_, posted_, sums_;
};

}  // namespace shoal::ranks
