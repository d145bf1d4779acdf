"""One rank of the stencils of ranks.py as one would write them without Shoal: C kernels, mpi4py, blocks and overlap."""

import ctypes
import os
import statistics
import sys
import time

import numpy as np

KERNELS = """
extern "C" void sweep2(const double* __restrict a, double* __restrict b, const long* size, const long* box) {
  const long m = size[1];
  for (long i = box[0]; i < box[1]; ++i)
    for (long at = i * m + box[2], end = i * m + box[3]; at < end; ++at)
      b[at] = (a[at - m] + a[at + m] + a[at - 1] + a[at + 1]) * 0.25;
}
extern "C" void sweep3(const double* __restrict a, double* __restrict b, const long* size, const long* box) {
  const long m = size[2], p = size[1] * m;
  for (long i = box[0]; i < box[1]; ++i)
    for (long j = box[2]; j < box[3]; ++j)
      for (long at = i * p + j * m + box[4], end = at + box[5] - box[4]; at < end; ++at)
        b[at] = (a[at - p] + a[at + p] + a[at - m] + a[at + m] + a[at - 1] + a[at + 1]) * 0.125;
}
"""
REPEATS = 5


def start_values(index):
    axes = np.ix_(*(np.arange(part.start, part.stop) for part in index))
    return 1 + sum(np.sin(axis * (0.3 + n)) ** 2 for n, axis in enumerate(axes))


def pieces(shape):
    """The box that needs no halo, and the boxes around it."""
    inner, ends = [(2, n - 2) for n in shape], []
    for dim, n in enumerate(shape):
        ends += [[*inner[:dim], end, *((1, m - 1) for m in shape[dim + 1 :])] for end in ((1, 2), (n - 2, n - 1))]
    return [(ctypes.c_long * 6)(*np.ravel(box)) for box in (inner, *ends)]


def main(library, dims, size, steps):
    from mpi4py import MPI

    grid = MPI.COMM_WORLD.Create_cart(MPI.Compute_dims(MPI.COMM_WORLD.size, dims))
    if len(cores := sorted(os.sched_getaffinity(0))) >= grid.size:
        os.sched_setaffinity(0, np.array_split(cores, grid.size)[grid.rank].tolist())
    places = zip(grid.coords, grid.dims, strict=True)
    index = [slice((size - 2) * at // count, (size - 2) * (at + 1) // count + 2) for at, count in places]
    a, b = start_values(index), start_values(index)

    def face(dim, at):
        sizes = [1 if other == dim else n - 2 for other, n in enumerate(a.shape)]
        return MPI.DOUBLE.Create_subarray(a.shape, sizes, [at if other == dim else 1 for other in range(dims)]).Commit()

    def requests(array):
        for dim, n in enumerate(a.shape):
            for peer, own, halo in zip(grid.Shift(dim, 1), (1, n - 2), (0, n - 1), strict=True):
                if peer != MPI.PROC_NULL:
                    yield grid.Recv_init([array, 1, face(dim, halo)], peer)
                    yield grid.Send_init([array, 1, face(dim, own)], peer)

    sweep, shape = getattr(ctypes.CDLL(library), f"sweep{dims}"), (ctypes.c_long * 3)(*a.shape)
    sweep.argtypes, (inner, *ends), times = [ctypes.c_void_p] * 4, pieces(a.shape), []
    turns = [(source.ctypes.data, target.ctypes.data, list(requests(source))) for source, target in ((a, b), (b, a))]
    for _ in range(REPEATS + 1):
        grid.Barrier()
        start = time.perf_counter()
        for source, target, messages in turns * steps:
            MPI.Prequest.Startall(messages)
            sweep(source, target, shape, inner)
            MPI.Request.Waitall(messages)
            for box in ends:
                sweep(source, target, shape, box)
        grid.Barrier()
        times.append(time.perf_counter() - start)
    total = grid.reduce(a[(slice(1, -1),) * dims].sum())
    if grid.rank == 0:
        print(statistics.median(times[1:]), total)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
