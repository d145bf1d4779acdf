"""CPU ranks beside what one would write without Shoal. Usage: python benchmarks/ranks.py [--ranks 8 16]

Stencils: NumPy-style programs on arrays that stay on the ranks, beside stencil_peer.py. Both have one pinned thread per
rank. The last column is what `shoal bench --rehearse` predicts, over Shoal's measured time.

Calls: a program with a tiny input, beside one byte to and from each of as many processes, over pipes.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import dace
import numpy as np
import stencil_peer

import shoal
from libnodes.build import toolchain
from libnodes.collectives import mpi
from shoal._compiler.progress import silent
from shoal._devices import Device
from shoal._tools.rehearsing import rehearse

N = dace.symbol("N")
ECHO = "import os\nwhile byte := os.read(0, 1): os.write(1, byte)"


def square(a, b):
    b[1:-1, 1:-1] = (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:]) * 0.25


def cube(a, b):
    b[1:-1, 1:-1, 1:-1] = 0.125 * (
        a[:-2, 1:-1, 1:-1]
        + a[2:, 1:-1, 1:-1]
        + a[1:-1, :-2, 1:-1]
        + a[1:-1, 2:, 1:-1]
        + a[1:-1, 1:-1, :-2]
        + a[1:-1, 1:-1, 2:]
    )


@dace.program
def in_two(a: dace.float64[N, N], b: dace.float64[N, N], steps: dace.int64):
    for _ in range(steps):
        square(a, b)
        square(b, a)


@dace.program
def in_three(a: dace.float64[N, N, N], b: dace.float64[N, N, N], steps: dace.int64):
    for _ in range(steps):
        cube(a, b)
        cube(b, a)


#: The program, its dimensions, their size, and the steps of a call.
CASES = [(in_two, 2, 1024, 200), (in_two, 2, 6000, 10), (in_three, 3, 128, 100), (in_three, 3, 384, 5)]


def with_mpi4py(ranks, *case):
    found = mpi.require()
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"] * found.is_open_mpi
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, "sweep.so"))
        flags = ["-O3", "-march=native", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
        subprocess.run([toolchain.cxx(), *flags], input=stencil_peer.KERNELS, text=True, check=True)
        script = [sys.executable, stencil_peer.__file__, library, *map(str, case)]
        # Open MPI's launcher refuses the variables that a rehearsal's MPI has set, which `os.environ` lacks.
        said = subprocess.check_output([found.mpiexec, *options, "-n", str(ranks), *script], text=True, env=os.environ)
    return tuple(map(float, said.split()))


def median_time(call, count):
    times = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def bare_round_trip(ranks):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    children = [subprocess.Popen([sys.executable, "-c", ECHO], **pipes) for _ in range(ranks)]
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


def compare(ranks, source, dims, size, steps):
    peer, total = with_mpi4py(ranks, dims, size, steps)
    sdfg = source.to_sdfg()
    with shoal.compile(sdfg, devices=["cpu"] * ranks) as program:
        a, b = (program.put(name, stencil_peer.start_values, N=size) for name in "ab")
        program(a, b, steps)
        ours = median_time(functools.partial(program, a, b, steps), stencil_peer.REPEATS)
        np.testing.assert_allclose(a[(slice(1, -1),) * dims].sum(), total, rtol=1e-11)
    arguments = dict.fromkeys("ab", stencil_peer.start_values([slice(0, size)] * dims)) | {"steps": steps}
    found = rehearse(
        lambda devices: shoal.compile(sdfg, devices=devices), lambda _: arguments, [Device()], ranks, 1, silent
    )
    predicted = found.predicted / 1e3
    print(
        f"| {size}^{dims} | {ranks} | {ours:.3f} | {peer:.3f} | {peer / ours:.2f} | {predicted / ours:.2f} |",
        flush=True,
    )


def main(counts):
    print(f"Medians on {len(os.sched_getaffinity(0))} cores")
    print("| Stencil | Ranks | Shoal, s | C and mpi4py, s | Speed | Rehearsal |")
    for ranks in counts:
        for case in CASES:
            compare(ranks, *case)
    with shoal.compile(in_two, devices=["cpu"] * counts[0]) as program:
        call = median_time(functools.partial(program, np.ones((10, 10)), np.ones((10, 10)), 1), 5000)
    bare = bare_round_trip(counts[0])
    print(f"One step on 10 x 10: Shoal {call * 1e6:.0f} us, pipes {bare * 1e6:.0f} us, cost {call / bare:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[min(len(os.sched_getaffinity(0)), 8)])
    main(parser.parse_args().ranks)
