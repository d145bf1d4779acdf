"""Convolution, pooling and activations in NumPy, written from ONNX's specification. They share nothing with Shoal."""

import itertools
import math

import numpy as np

_erf = np.vectorize(math.erf, otypes=[float])

#: Each activation's ONNX operator, attributes, further inputs and value.
ACTIVATIONS = [
    ("Relu", {}, (), lambda x: np.maximum(x, 0)),
    ("LeakyRelu", {"alpha": 0.25}, (), lambda x: np.where(x > 0, x, x / 4)),
    ("Clip", {}, (0, 1.5), lambda x: np.clip(x, 0, 1.5)),
    ("Clip", {}, (-0.5, 1), lambda x: np.clip(x, -0.5, 1)),
    ("Sigmoid", {}, (), lambda x: 1 / (1 + np.exp(-x))),
    ("Tanh", {}, (), np.tanh),
    ("Gelu", {}, (), lambda x: x * (1 + _erf(x / 2**0.5)) / 2),
    ("Gelu", {"approximate": "tanh"}, (), lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2),
    ("HardSwish", {}, (), lambda x: x * np.clip(x + 3, 0, 6) / 6),
]


def _leaky(slope):
    return "LeakyRelu", {"alpha": slope}, (), lambda x: np.where(x < 0, x * slope, x)


def _clip(low, high):
    return "Clip", {}, (low, high), lambda x: np.minimum(np.maximum(x, low), high)


#: Those, and each range of each parameter.
ALL_ACTIVATIONS = [
    *ACTIVATIONS,
    ("Swish", {}, (), lambda x: x / (1 + np.exp(-x))),
    *map(_leaky, (3.0, 1.0, 0.96875, 0.0, -0.5, -3.0, np.inf)),
    *map(_clip, (0, 0, 0, 0, 1, -2, -np.inf, 0.5, 0, np.nan), (0, -1, 0.25, np.inf, 0.5, -1, 0.5, np.inf, np.nan, 1)),
]


def _geometry(extents, kernel, strides, dilations, pads=None, auto_pad="NOTSET", ceil_mode=0):
    """For each dimension: the padding before, the padding after, and the number of windows."""
    for dim, (extent, size, stride, dilation) in enumerate(zip(extents, kernel, strides, dilations, strict=True)):
        span = (size - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            count = math.ceil(extent / stride)
            total = max((count - 1) * stride + span - extent, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            yield before, total - before, count
        else:
            before, after = (pads[dim], pads[len(kernel) + dim]) if pads else (0, 0)
            count = (math.ceil if ceil_mode else math.floor)((extent + before + after - span) / stride) + 1
            yield before, after, count - bool(ceil_mode and (count - 1) * stride >= extent + before)


def _taps(x, kernel, padding, beyond, strides, dilations, **attributes):
    """What each kernel position sees. Padding has the value ``padding``, and what lies past it the value ``beyond``."""
    geometry = list(_geometry(x.shape[2:], kernel, strides, dilations, **attributes))
    x = np.pad(x, [(0, 0), (0, 0), *(g[:2] for g in geometry)], constant_values=padding)
    x = np.pad(x, [(0, 0), (0, 0), *((0, stride) for stride in strides)], constant_values=beyond)
    for tap in itertools.product(*map(range, kernel)):
        places = (k * d + s * np.arange(g[2]) for k, d, s, g in zip(tap, dilations, strides, geometry, strict=True))
        yield tap, x[:, :, *np.ix_(*places)]


def conv(x, w, bias=None, group=1, **attributes):
    y = 0
    for tap, seen in _taps(x, w.shape[2:], 0, 0, **attributes):
        parts = zip(np.split(seen, group, 1), np.split(w[:, :, *tap], group), strict=True)
        y = y + np.concatenate([np.einsum("nc...,mc->nm...", *part) for part in parts], 1)
    return y if bias is None else y + bias.reshape(-1, *[1] * (x.ndim - 2))


def max_pool(x, kernel_shape, **attributes):
    return np.max([seen for _, seen in _taps(x, kernel_shape, -np.inf, -np.inf, **attributes)], 0)


def average_pool(x, kernel_shape, count_include_pad=0, **attributes):
    padding = 0 if count_include_pad else np.nan
    return np.nanmean([seen for _, seen in _taps(x, kernel_shape, padding, np.nan, **attributes)], 0)
