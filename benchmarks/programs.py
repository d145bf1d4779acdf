"""The solvers of solvers.py in Shoal, beside NumPy or CuPy and beside DaCe's ``auto_optimize``.

With ``--jax``, those of jax_solvers.py are timed too. They are other programs, so they do not count in the ratio.

All are built at once, each in a process of its own, and then measured one at a time. Each call starts from the same
arguments, which are on the device, and waits for its results. Those are checked against NumPy's or CuPy's.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

os.environ.update(MPI4PY_RC_INITIALIZE="0", OMP_NUM_THREADS=os.environ.get("OMP_NUM_THREADS", "1"))
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import dace
import numpy as np
import solvers
from dace.transformation.auto.auto_optimize import auto_optimize

import shoal
from libnodes.build import toolchain


def auto_optimized(function, device, arguments, folder):
    """It gets the same OpenBLAS as Shoal, under the names that it calls."""
    dace.Config.set("default_build_folder", value=folder)
    sdfg = (program := dace.program(function)).to_sdfg()
    if device == "cuda":
        for desc in sdfg.arrays.values():
            if not desc.transient and type(desc) is dace.data.Array:
                desc.storage = dace.StorageType.GPU_Global
    else:
        use_openblas(toolchain.OPENBLAS.find())
    auto_optimize(sdfg, dace.DeviceType.GPU if device == "cuda" else dace.DeviceType.CPU)
    compiled = sdfg.compile()
    symbols = dace.frontend.python.parser.infer_symbols_from_datadescriptor(
        sdfg, {name: dace.data.create_datadescriptor(arguments[name]) for name in program.argnames}
    )
    return lambda **given: compiled(**given, **symbols)


def in_jax(name, made):
    """A function that gives its results, in the order of :func:`outcome`, and its seconds."""
    import jax
    import jax_solvers

    given = jax.block_until_ready(jax.device_put(made))
    compiled = jax.jit(getattr(jax_solvers, name)).lower(**given).compile()

    def run():
        start = time.perf_counter()
        found = jax.block_until_ready(compiled(**given))
        seconds = time.perf_counter() - start
        arrays = [found.get(key, given[key]) for key, value in made.items() if isinstance(value, np.ndarray)]
        return [*arrays, *found.get("returned", ())], seconds

    return run


def jax_milliseconds(run, expected, module, seconds):
    if not are_close([module.from_dlpack(value) for value in run()[0]], expected):
        raise RuntimeError("JAX's result differs")
    samples, end = [], time.perf_counter() + seconds
    while len(samples) < 3 or time.perf_counter() < end:
        samples.append(run()[1] * 1e3)
    return statistics.median(samples)


def use_openblas(found):
    from dace.libraries.blas.environments import OpenBLAS

    names = [f"cblas_{t}{name}" for t in "sdcz" for name in ("gemm", "gemv", "dot", "omatcopy", "axpy", "ger")]
    names += [f"LAPACKE_{t}{name}" for t in "sdcz" for name in ("potrf", "getrf", "getrs", "getri")]
    OpenBLAS.is_installed = staticmethod(lambda: True)
    OpenBLAS.cmake_packages, OpenBLAS.cmake_variables, OpenBLAS.cmake_link_flags = [], {}, []
    OpenBLAS.cmake_includes, OpenBLAS.cmake_libraries = [str(found.include)], [str(found.library)]
    OpenBLAS.cmake_compile_flags = [f"-D{name}=scipy_{name}" for name in names]


def outcome(call, arguments, module):
    """What the call leaves and returns, and its seconds."""
    given = {name: value.copy() if hasattr(value, "copy") else value for name, value in arguments.items()}
    wait = module.cuda.runtime.deviceSynchronize if module is not np else lambda: None
    wait()
    start = time.perf_counter()
    returned = call(**given)
    wait()
    seconds = time.perf_counter() - start
    results = [*given.values(), *(returned if isinstance(returned, tuple) else [returned])]
    return [module.asarray(value) for value in results if hasattr(value, "shape")], seconds


def measure(name, options, turn, built):
    warnings.simplefilter("ignore")
    kernel, module = solvers.KERNELS[name], np if options.device == "cpu" else __import__("cupy")
    made = kernel.arguments(kernel.sizes[options.device])
    arguments = {key: module.asarray(value) if isinstance(value, np.ndarray) else value for key, value in made.items()}
    with tempfile.TemporaryDirectory() as folder:
        calls, notes, start = {"array": kernel.interpreted(module)}, [], time.perf_counter()
        try:
            calls["shoal"] = shoal.compile(dace.program(kernel.function), devices=options.device)
            notes.append(f"built in {time.perf_counter() - start:.0f} s")
            if options.jax:
                calls["jax"] = in_jax(name, made)
            if not options.without_dace:
                calls["auto"] = auto_optimized(kernel.function, options.device, arguments, folder)
        except Exception as error:
            if "shoal" not in calls or (options.jax and "jax" not in calls):
                raise
            notes.append(f"auto_optimize failed with {type(error).__name__}")
        finally:
            built()
        with turn:
            try:
                return compare(name, calls, arguments, module, options.seconds, notes)
            finally:
                if module is not np:  # the others wait on the same GPU
                    with contextlib.suppress(RuntimeError):
                        module.get_default_memory_pool().free_all_blocks()


def are_close(results, expected):
    return all(abs(a - b).max() <= 1e-9 * abs(b).max() for a, b in zip(results, expected, strict=True))


def is_right(call, expected, arguments, module):
    return are_close(outcome(call, arguments, module)[0], expected)


def milliseconds(calls, arguments, module, seconds):
    samples, end = {key: [] for key in calls}, time.perf_counter() + seconds
    while len(samples["shoal"]) < 3 or time.perf_counter() < end:
        for key, call in calls.items():
            samples[key].append(outcome(call, arguments, module)[1] * 1e3)
    return {key: statistics.median(found) for key, found in samples.items()}


def compare(name, calls, arguments, module, seconds, notes):
    """The others are measured once without ``auto_optimize``, whose faults can leave the GPU unusable."""
    expected, _ = outcome(calls["array"], arguments, module)
    if not is_right(calls["shoal"], expected, arguments, module):
        raise RuntimeError(f"Shoal is wrong on {name}")
    beside = {"jax": jax_milliseconds(calls.pop("jax"), expected, module, seconds)} if "jax" in calls else {}
    times = milliseconds({key: calls[key] for key in ("array", "shoal")}, arguments, module, seconds)
    try:
        if "auto" in calls and is_right(calls["auto"], expected, arguments, module):
            times = milliseconds(calls, arguments, module, seconds)
        elif "auto" in calls:
            notes.append("auto_optimize is wrong")
    except RuntimeError:
        notes.append("auto_optimize fails as it runs")
    ratios = {key: times[key] / times["shoal"] for key in times if key != "shoal"}
    times |= beside
    columns = "".join(f"{times.get(key, float('nan')):10.2f}" for key in ("array", "auto", "jax", "shoal"))
    print(f"{name:22}{columns}{min(ratios.values()):8.2f}   {', '.join(notes)}", flush=True)
    return {key: times[key] / times["shoal"] for key in times} | {"faster": min(ratios.values())}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=list(solvers.KERNELS))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--seconds", type=float, default=1.0, help="for each kernel")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="kernels that build at once")
    parser.add_argument("--without-dace", action="store_true", help="leave out auto_optimize")
    parser.add_argument("--jax", action="store_true", help="time JAX too, on its default device")
    options = parser.parse_args()
    peer, found, context = "NumPy" if options.device == "cpu" else "CuPy", [], multiprocessing.get_context("spawn")
    print(f"{'Milliseconds':22}{peer:>10}{'auto':>10}{'JAX':>10}{'Shoal':>10}{'Ratio':>8}")
    with context.Manager() as manager:
        for first in range(0, len(options.kernels), options.jobs):
            names = options.kernels[first : first + options.jobs]
            shared = options, manager.Lock(), manager.Barrier(len(names)).wait
            with ProcessPoolExecutor(len(names), context) as pool:
                found += [pool.submit(measure, name, *shared) for name in names]
    failures = {
        name: future.exception() for name, future in zip(options.kernels, found, strict=True) if future.exception()
    }
    found = [future.result() for future in found if not future.exception()]
    for key, title in {"array": peer, "auto": "auto_optimize", "faster": "the faster of them", "jax": "JAX"}.items():
        if ratios := [one[key] for one in found if key in one]:
            print(f"Against {title}: geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")
    if failures:
        raise ExceptionGroup(f"{', '.join(failures)} failed", list(failures.values()))


if __name__ == "__main__":
    main()
