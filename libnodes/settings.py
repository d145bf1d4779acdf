"""DaCe's settings while Shoal works. They are put back afterwards."""

import contextlib
from collections.abc import Iterator

from dace import config

#: DaCe's default flags let the compiler turn a division into a multiplication, which changes results.
_UNSAFE_FLAGS = ("-freciprocal-math", "-fno-signed-zeros", "-ffast-math")
#: Arrays of different types take turns in the same bytes of the arena.
_ADDED_FLAGS = ("-fno-strict-aliasing",)
_TYPES_APART = "-DSHOAL_TYPES_APART"


@contextlib.contextmanager
def dace_settings(gpu_architecture: str | None = None) -> Iterator[None]:
    given = config.Config.get("compiler", "cpu", "args").split()
    added = () if _TYPES_APART in given else _ADDED_FLAGS
    flags = [*(flag for flag in given if flag not in (*_UNSAFE_FLAGS, *_ADDED_FLAGS)), *added]
    settings = {
        ("compiler", "cpu", "args"): " ".join(flags),
        ("compiler", "cuda", "backend"): "cuda",
        ("compiler", "cuda", "max_concurrent_streams"): 1,  # so that a call can be captured as a CUDA graph
        ("compiler", "lineinfo"): "none",  # otherwise each new node walks the Python stack
        ("progress",): False,
        ("store_history",): False,
    }
    if gpu_architecture is not None:
        settings["compiler", "cuda", "cuda_arch"] = gpu_architecture
    with contextlib.ExitStack() as stack:
        for path, value in settings.items():
            stack.enter_context(config.set_temporary(*path, value=value))
        yield


def types_kept_apart() -> contextlib.AbstractContextManager:
    """For a program whose arena holds one type only. The compiler then vectorizes more of its OpenMP loops."""
    flags = config.Config.get("compiler", "cpu", "args")
    return config.set_temporary("compiler", "cpu", "args", value=f"{flags} {_TYPES_APART}")
