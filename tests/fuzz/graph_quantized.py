"""Quantized layers for a drawn graph, in which no rounding error can change an integer.

All that is dequantized has a power of two as its scale, so each sum is a whole number of ``_UNIT``. It is quantized
by an odd number of those, which leaves no tie.
"""

import numpy as np

from tests.fuzz.graph_drawing import Drawing, need

_STEP, _WEIGHT_STEP = np.float32(2**-5), np.float32(2**-10)
_UNIT = _STEP * _WEIGHT_STEP


class QuantizedSteps(Drawing):
    def quantized(self, x):
        need(x in self.exact and self.is_filled(x) and self.rank(x) > self.first_dim)
        y = self._requantized(x, _STEP)
        for _ in range(self.pick([1, 2, 3])):
            sums = self._convolution(y) if self.rank(y) > 2 and self.chance(0.8) else self._matmul(y)
            if self.shapes(sums) == self.shapes(y) and self.chance(0.6):
                sums = self.add("Add", sums, y)
            if self.chance(0.4):
                sums = self.add("Relu", sums)
            y = self._requantized(sums, _UNIT * self.pick([257, 1023]))
        self.exact.add(y)
        return y

    def _integers(self, dtype, shape=()):
        return self.numbers.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)

    def _requantized(self, x, step):
        dtype = self.pick([np.uint8, np.int8])
        zero = self.pick([dtype(0), self._integers(dtype)])
        return self.add("DequantizeLinear", self.add("QuantizeLinear", x, step, zero), _STEP, zero)

    def _weights(self, shape, axis):
        dtype, each = self.pick([np.int8, np.int8, np.uint8]), self.pick([(), (shape[axis],)])
        steps = _WEIGHT_STEP * self.numbers.integers(1, 3, each).astype(np.float32)
        zeros = np.full(each, 128 * (dtype is np.uint8), dtype)
        return self.add("DequantizeLinear", self._integers(dtype, shape), steps, zeros, axis=axis)

    def _width(self, same):
        return self.pick([self.size(), self.size(), same, 16, 24, 32])

    def _bias(self, count):
        return _UNIT * self.numbers.integers(-9999, 9999, count).astype(np.float32)

    def _matmul(self, x):
        columns = self._width(rows := self.fixed(x, -1))
        y = self.add("MatMul", x, self._weights([rows, columns], 1))
        return self.add("Add", y, self._bias(columns)) if self.chance(0.5) else y

    def _convolution(self, x):
        channels, kernel = self.fixed(x, 1), [self.pick([1, 1, 2, 3, 3, 5]) for _ in range(self.rank(x) - 2)]
        kernel = self.pick([kernel, kernel[:1] * len(kernel), [3] * len(kernel)])
        group = self.pick([1, channels, self.pick([n for n in range(1, 9) if channels % n == 0])])
        filters = self._width(channels) if group == 1 else self.pick([channels, channels, 2 * channels, 16 * group])
        gaps = [self.pick([1, 1, 1, 2, 6])] * len(kernel)
        pads = [((n - 1) * gaps[0] + end) // 2 for end in (0, 1) for n in kernel]
        operands = [self._weights([filters, channels // group, *kernel], 0), self._bias(filters)][: self.pick([1, 2])]
        strides = [self.pick([1, 1, 1, 2]) for _ in kernel]
        return self.add("Conv", x, *operands, group=group, pads=pads, strides=strides, dilations=gaps)
