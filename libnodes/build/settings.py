"""DaCe's settings while Shoal works. They are put back afterwards."""

import contextlib
from collections.abc import Iterator

from dace import config

#: DaCe's default flags let the compiler turn a division into a multiplication, which changes results.
_UNSAFE_FLAGS = ("-freciprocal-math", "-fno-signed-zeros", "-ffast-math")


@contextlib.contextmanager
def dace_settings(gpu_architecture: str | None = None) -> Iterator[None]:
    given = config.Config.get("compiler", "cpu", "args").split()
    flags = [flag for flag in given if flag not in _UNSAFE_FLAGS]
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
