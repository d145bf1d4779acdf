"""How far two results are apart, and how far they may be."""

import math

import numpy as np

_BY_TYPE = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_BY_TYPE |= {"complex128": _BY_TYPE["float64"], "complex64": _BY_TYPE["float32"]}
_BY_PRECISION = {None: 0.0, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}
#: A last bit can move a quantized value by a whole step, and later layers amplify that.
QUANTIZED = 1e-1


def default(dtype: str, precision: str | None) -> float:
    """For :func:`error`. Integers and booleans must be equal."""
    return max(_BY_TYPE[dtype], _BY_PRECISION[precision]) if dtype in _BY_TYPE else 0.0


def error(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference, as a share of the largest finite expected value.

    It is infinite if the shapes differ, if integers do, or if one has an infinity or NaN that the other lacks.
    """
    if found.shape != expected.shape:
        return math.inf
    if expected.dtype.name not in _BY_TYPE:
        return 0.0 if np.array_equal(found, expected) else math.inf
    found, expected = (
        array.astype(np.complex128 if np.iscomplexobj(array) else np.float64) for array in (found, expected)
    )
    finite = np.isfinite(expected)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True) or not np.isfinite(found[finite]).all():
        return math.inf
    difference = float(np.abs(found[finite] - expected[finite]).max(initial=0))
    return difference / (float(np.abs(expected[finite]).max(initial=0)) or 1.0)
