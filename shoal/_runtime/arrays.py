"""Accepts arrays in the forms in which people hold them."""

import sys
from typing import Any

import numpy as np

from libnodes.errors import InputError
from libnodes.formulas import dtypes
from shoal._gpus import selected

_DLPACK_GPU_MEMORY = (2, 13)  # kDLCUDA, kDLCUDAManaged


class OnRanks:
    """What the checks of a call need to know of a :class:`shoal.Array`."""

    shape: tuple[int, ...]
    dtype: np.dtype


def as_array(name: str, value: Any, dtype: str) -> Any:
    """``value`` as a NumPy or CuPy array of type ``dtype``, sharing its memory unless it must be converted.

    Floats convert to other floats, and integers to other integers, provided that the values fit.
    """
    wanted = dtypes.to_numpy(dtype)
    array = value if type(value) is np.ndarray or isinstance(value, OnRanks) else shared(name, value)
    if array.dtype == wanted:
        return array
    if isinstance(array, OnRanks):
        raise InputError(f"The input {name!r} must be of type {dtype}, but is {array.dtype}. Make it with this `put`.")
    own = array.dtype.name
    is_literal = isinstance(value, list | tuple | int) and (own in dtypes.INTEGERS or array.size == 0)
    is_kin = own == dtype or any(own in kind and dtype in kind for kind in (dtypes.FLOATS, dtypes.INTEGERS))
    if not (is_kin or (is_literal and dtype != "bool")):
        raise InputError(
            f"The input {name!r} must be of type {dtype}, but is {own}. Convert it with .astype('{dtype}')."
        )
    with selected(gpu_of(array)):
        return _converted(name, array, dtype)


def _converted(name: str, array: Any, dtype: str) -> Any:
    own, wanted = array.dtype.name, dtypes.to_numpy(dtype)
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


def shared(name: str, value: Any, is_written: bool = False) -> Any:
    """``value`` as a NumPy or CuPy array of its own type. It is a copy only if its memory does not hold its values."""
    if type(value).__module__ == "cupy":
        return value
    if np.ma.is_masked(value):
        raise InputError(f"The input {name!r} has masked elements. Give them values, as with .filled(0).")
    if (is_tensor := is_torch_tensor(value)) and is_written and is_lazy(value):
        raise InputError(f"The program writes to {name!r}, a view that torch has yet to compute. Pass its .clone().")
    try:
        return _from_torch(value) if is_tensor else _exported(value)
    except (BufferError, ImportError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"The input {name!r} cannot be read as an array: {error}. Give a NumPy array.") from error


def is_torch_tensor(value: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def is_lazy(tensor: Any) -> bool:
    """Whether a torch tensor is yet to be negated or conjugated, or is zeros with no memory. DLPack cannot say so."""
    return bool(tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor())


def _from_torch(tensor: Any) -> Any:
    tensor = tensor.detach()  # torch exports no tensor that needs a gradient
    if is_lazy(tensor):
        tensor = tensor.clone()
    if tensor.numel() and not tensor.data_ptr():
        raise BufferError(f"a {type(tensor).__name__} has no memory of its own")
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:  # which NumPy does not take through DLPack
        return _exported(tensor.view(torch.int16)).view(dtypes.to_numpy("bfloat16"))
    return _exported(tensor)


def _exported(value: Any) -> Any:
    has_dlpack = hasattr(value, "__dlpack_device__") and not isinstance(value, np.ndarray)
    if value.__dlpack_device__()[0] in _DLPACK_GPU_MEMORY if has_dlpack else hasattr(value, "__cuda_array_interface__"):
        import cupy

        # Either way, CuPy orders its current stream after the one on which the array was written.
        return cupy.from_dlpack(value) if has_dlpack else cupy.asarray(value)
    is_bfloat16 = str(getattr(value, "dtype", None)) == "bfloat16"  # as JAX holds it, which gives it to asarray
    return np.from_dlpack(value) if has_dlpack and not is_bfloat16 else np.asarray(value)


def gpu_of(array: Any) -> int | None:
    """The GPU on which a result of :func:`as_array` lies, if any."""
    return None if isinstance(array, np.ndarray | OnRanks) else int(array.device.id)


def on_host(array: Any) -> np.ndarray:
    """A result of :func:`as_array`, as a NumPy array."""
    with selected(gpu := gpu_of(array)):
        return np.asarray(array) if gpu is None else array.get()
