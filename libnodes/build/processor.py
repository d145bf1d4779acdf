"""Which of the processor's instructions the code is built for."""

import functools
import re
import subprocess
from pathlib import Path

from dace.config import Config

from libnodes.build import toolchain

_SHORT_COPIES = ("-mmove-max=128", "-mstore-max=128")
_LOADED_CONSTANTS = ("-mtune-ctrl=^inter_unit_moves_to_vec",)


def flags() -> tuple[str, ...]:
    """Those of DaCe's flags that choose the instructions."""
    given = Config.get("compiler", "cpu", "args").split()
    return tuple(flag for flag in given if flag.startswith("-m") and flag not in _SHORT_COPIES + _LOADED_CONSTANTS)


def switches() -> frozenset[str]:
    """The macros such as ``__AVX2__`` that the C++ compiler sets, without their underscores. Empty if there is none."""
    return _switches(cxx, flags()) if (cxx := toolchain.find_cxx()) else frozenset()


def safeguards(cxx: Path) -> tuple[str, ...]:
    """Flags for generated code, which may hold any constant.

    GCC 12.1 and 12.2 copy some constants of 32 or 64 bytes as repeats of their first eight (its bug 108599).
    GCC 12 to 15 may build the constant indices of a gather instruction in the register that holds its mask,
    unless they must load such constants from memory.
    """
    macros = dict(re.findall(r"#define __(x86_64|GNUC|GNUC_MINOR)__ (\d+)$", _macros(cxx, ()), re.M))
    version = int(macros.get("GNUC", 0)), int(macros.get("GNUC_MINOR", 0))
    if "x86_64" not in macros or version < (12, 0):
        return ()
    return _LOADED_CONSTANTS + _SHORT_COPIES * (version < (12, 3))


@functools.cache
def _switches(cxx: Path, given: tuple[str, ...]) -> frozenset[str]:
    return frozenset(re.findall(r"#define __(\w+(?=__ )|ARM_FEATURE_\w+)_* 1\b", _macros(cxx, given)))


@functools.cache
def _macros(cxx: Path, given: tuple[str, ...]) -> str:
    return subprocess.run([cxx, *given, "-dM", "-E", "-x", "c++", "/dev/null"], capture_output=True, text=True).stdout
