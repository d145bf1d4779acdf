"""CPU ranks beside what one would write without Shoal. Usage: python benchmarks/ranks.py [--size N] [--steps N]

Jacobi: Shoal's time is that of a whole call, with the copies to and from the ranks. The peer is the same kernel in C,
with an mpi4py halo exchange, and its time leaves out all setup. Both have one pinned thread per rank.

Calls: a program with a tiny input, beside one byte to and from each of as many processes, over pipes.
"""

import argparse
import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

RANKS, REPEATS = 4, 3
KERNEL = """
extern "C" void sweep(const double* __restrict a, double* __restrict b, long rows, long m) {
  for (long i = 1; i <= rows; ++i)
    for (long j = 1; j < m - 1; ++j)
      b[i * m + j] = 0.25 * (a[(i - 1) * m + j] + a[(i + 1) * m + j] + a[i * m + j - 1] + a[i * m + j + 1]);
}
"""
ECHO = "import os\nwhile byte := os.read(0, 1): os.write(1, byte)"


def grid(size):
    return np.random.default_rng(0).random((size, size))


def peer_rank(library, size, steps):
    from mpi4py import MPI

    world, sweep = MPI.COMM_WORLD, ctypes.CDLL(library).sweep
    sweep.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long, ctypes.c_long]
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, np.array_split(cores, RANKS)[world.rank].tolist() if len(cores) >= RANKS else cores)
    up, down = (rank if 0 <= rank < RANKS else MPI.PROC_NULL for rank in (world.rank - 1, world.rank + 1))
    first, stop = ((size - 2) * rank // RANKS for rank in (world.rank, world.rank + 1))
    whole, times = grid(size), []
    for _ in range(REPEATS):
        a, b = whole[first : stop + 2].copy(), whole[first : stop + 2].copy()
        world.Barrier()
        start = time.perf_counter()
        for source, target in [(a, b), (b, a)] * steps:
            world.Sendrecv(source[1], up, recvbuf=source[-1], source=down)
            world.Sendrecv(source[-2], down, recvbuf=source[0], source=up)
            sweep(source.ctypes.data, target.ctypes.data, stop - first, size)
        world.Barrier()
        times.append(time.perf_counter() - start)
    squares = world.reduce(np.square(a[1:-1]).sum())
    if world.rank == 0:
        print(statistics.median(times), squares)


def jacobi_with_mpi4py(size, steps):
    from libnodes.build import toolchain
    from libnodes.collectives import mpi

    found = mpi.require()
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"] * found.is_open_mpi
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, "sweep.so"))
        flags = ["-O3", "-march=native", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
        subprocess.run([toolchain.cxx(), *flags], input=KERNEL, text=True, check=True)
        script = [sys.executable, __file__, f"--size={size}", f"--steps={steps}", f"--peer={library}"]
        said = subprocess.check_output([found.mpiexec, *options, "-n", str(RANKS), *script], text=True)
    return tuple(map(float, said.split()))


def median_time(call, count):
    times = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def bare_round_trip():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    children = [subprocess.Popen([sys.executable, "-c", ECHO], **pipes) for _ in range(RANKS)]
    inputs, outputs = [child.stdin.fileno() for child in children], [child.stdout.fileno() for child in children]

    def call():
        for file in inputs:
            os.write(file, b"x")
        for file in outputs:
            os.read(file, 1)

    seconds = median_time(call, 5000)
    for child in children:
        child.communicate()
    return seconds


def main(size, steps):
    import runpy

    import shoal
    from transforms import GPUMultiTransformMap

    os.environ["OMP_NUM_THREADS"] = "1"
    peer, peer_squares = jacobi_with_mpi4py(size, steps)
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/multidevice/jacobi.py"), run_name="example")
    sdfg = example["jacobi"].to_sdfg()
    sdfg.apply_transformations_repeated(GPUMultiTransformMap)
    with shoal.compile(sdfg, devices=["cpu"] * RANKS) as program:
        a, b = grid(size), grid(size)
        program(a=a, b=b, STEPS=steps)
        np.testing.assert_allclose(np.square(a[1:-1]).sum(), peer_squares, rtol=1e-12)
        ours = median_time(lambda: program(a=a, b=b, STEPS=steps), REPEATS)
        a, b = grid(10), grid(10)
        call = median_time(lambda: program(a=a, b=b, STEPS=1), 5000)
    bare = bare_round_trip()
    print(f"{RANKS} CPU ranks on {len(os.sched_getaffinity(0))} cores, medians")
    print(f"Jacobi, {size} x {size}, {steps} steps: Shoal {ours:.3f} s, mpi4py {peer:.3f} s, speed {peer / ours:.2f}")
    print(f"One step on 10 x 10: Shoal {call * 1e6:.0f} us, pipes {bare * 1e6:.0f} us, cost {call / bare:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer:
        peer_rank(arguments.peer, arguments.size, arguments.steps)
    else:
        main(arguments.size, arguments.steps)
