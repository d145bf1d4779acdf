"""Accepts arrays in the forms in which people hold them."""

from typing import Any

import numpy as np

from libnodes import dtypes
from libnodes.errors import InputError

_DLPACK_GPU_MEMORY = (2, 13)  # kDLCUDA, kDLCUDAManaged


def as_array(name: str, value: Any, dtype: str) -> Any:
    """``value`` as a NumPy or CuPy array of type ``dtype``, sharing its memory unless it must be converted.

    Floats convert to other floats, and integers to other integers, provided that the values fit.
    """
    wanted = dtypes.to_numpy(dtype)
    array = value if type(value) is np.ndarray else _shared(name, value)
    if array.dtype == wanted:
        return array
    own = array.dtype.name
    is_literal = isinstance(value, list | tuple | int) and (own in dtypes.INTEGERS or array.size == 0)
    is_kin = own == dtype or any(own in kind and dtype in kind for kind in (dtypes.FLOATS, dtypes.INTEGERS))
    if not (is_kin or (is_literal and dtype != "bool")):
        raise InputError(
            f"The input {name!r} must be of type {dtype}, but is {own}. Convert it with .astype('{dtype}')."
        )
    with np.errstate(over="ignore"):
        converted = array.astype(wanted)
    if dtype in dtypes.INTEGERS:
        fits = array.size == 0 or (
            dtypes.lowest(dtype) <= int(array.min()) and int(array.max()) <= dtypes.highest(dtype)
        )
    else:
        fits = own not in dtypes.FLOATS or int(np.isinf(converted).sum()) == int(np.isinf(array).sum())
    if not fits:
        raise InputError(
            f"The input {name!r} must be of type {dtype}, and some of its {own} values do not fit into that."
        )
    return converted


def _shared(name: str, value: Any) -> Any:
    if type(value).__module__ == "cupy":
        return value
    if getattr(value, "requires_grad", False):  # torch exports no tensor that does
        value = value.detach()
    try:
        has_dlpack = hasattr(value, "__dlpack_device__") and not isinstance(value, np.ndarray)
        if (
            value.__dlpack_device__()[0] in _DLPACK_GPU_MEMORY
            if has_dlpack
            else hasattr(value, "__cuda_array_interface__")
        ):
            import cupy

            # Either way, CuPy orders its current stream after the one on which the array was written.
            return cupy.from_dlpack(value) if has_dlpack else cupy.asarray(value)
        return np.from_dlpack(value) if has_dlpack else np.asarray(value)
    except (BufferError, ImportError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"The input {name!r} cannot be read as an array: {error}. Give a NumPy array.") from error


def gpu_of(array: Any) -> int | None:
    """The GPU on which a result of :func:`as_array` lies, if any."""
    return None if isinstance(array, np.ndarray) else int(array.device.id)


def on_host(array: Any) -> np.ndarray:
    """A result of :func:`as_array`, as a NumPy array."""
    return array if isinstance(array, np.ndarray) else array.get()
