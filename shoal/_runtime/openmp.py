"""The threads of generated loops and of the CPU's libraries."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

_OMP_PAUSE_SOFT = 1
#: Whether this is a forked child, in which OpenMP would wait for the threads that it had in the parent.
_has_lost_threads = False


def _loaded() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None


@contextlib.contextmanager
def team_of(count: int, program: ctypes.CDLL) -> Iterator[None]:
    """Has this thread's calls of ``program`` use ``count`` threads."""
    if _has_lost_threads or not hasattr(program, "omp_set_num_threads"):  # then it has no parallel loop
        yield
        return
    before = program.omp_get_max_threads()
    program.omp_set_num_threads(count)
    try:
        yield
    finally:
        program.omp_set_num_threads(before)


def _before_fork() -> None:
    if pause := getattr(_loaded(), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)  # it ends the idle threads, and each side starts new ones when it needs them


def _in_child() -> None:
    global _has_lost_threads
    if (openmp := _loaded()) and not hasattr(openmp, "omp_pause_resource_all"):  # some wheels bring GCC 8's
        openmp.omp_set_num_threads(1)
        _has_lost_threads = True


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
