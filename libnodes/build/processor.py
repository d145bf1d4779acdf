"""Which of the processor's instructions the code is built for."""

import functools
import re
import subprocess
from pathlib import Path

from dace.config import Config

from libnodes.build import toolchain


def flags() -> tuple[str, ...]:
    """Those of DaCe's flags that choose the instructions."""
    return tuple(flag for flag in Config.get("compiler", "cpu", "args").split() if flag.startswith("-m"))


def switches() -> frozenset[str]:
    """The macros such as ``__AVX2__`` that the C++ compiler sets, without their underscores. Empty if there is none."""
    return _switches(cxx, flags()) if (cxx := toolchain.find_cxx()) else frozenset()


@functools.cache
def _switches(cxx: Path, given: tuple[str, ...]) -> frozenset[str]:
    done = subprocess.run([cxx, *given, "-dM", "-E", "-x", "c++", "/dev/null"], capture_output=True, text=True)
    return frozenset(re.findall(r"#define __(\w+(?=__ )|ARM_FEATURE_\w+)_* 1\b", done.stdout))
