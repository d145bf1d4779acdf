"""Small random graphs give the same results optimized, unoptimized and in ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper

import transforms
from tests.sdfg_frontend.batches import Batch
from tests.sdfg_frontend.cases import node, oracle

GRAPHS_PER_PROGRAM, STEPS = 12, 9


class RandomGraph:
    """Draws operators whose results are continuous in their inputs, so that rounding cannot flip anything."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.values, self.nodes, self.weights, self.unused = {}, [], [], []
        shape = rng.integers(1, 6, rng.integers(2, 5)).tolist()
        self.feed = {name: self.normal(shape) for name in "ab"}
        self.values |= self.feed
        self.pool = list(self.feed)
        steps = [self.unary, self.binary, self.binary, self.move, self.cut, self.reduce, self.product, self.window]
        for _ in range(STEPS):
            source = self.pool[-1] if rng.random() < 0.7 else self.pick(self.pool)
            self.pool.append(self.pick([*steps, self.normalize, self.attend])(source, self.values[source].shape))
        dims = [f"d{dim}" if seed % 2 and rng.random() < 0.7 else extent for dim, extent in enumerate(shape)]
        inputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, dims) for name in self.feed]
        outputs = map(helper.make_empty_tensor_value_info, dict.fromkeys([*self.unused, self.pick(self.pool[2:])]))
        graph = helper.make_graph(self.nodes, f"seed {seed}", inputs, list(outputs), self.weights)
        self.model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def normal(self, shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def add(self, op_type, *operands, **attributes):
        """Operands are names or constants."""
        names = []
        for operand in operands:
            if not isinstance(operand, str):
                self.weights.append(onnx.numpy_helper.from_array(np.asarray(operand), f"w{len(self.weights)}"))
                self.values[self.weights[-1].name] = np.asarray(operand)
            names.append(operand if isinstance(operand, str) else self.weights[-1].name)
        result, alone = f"v{len(self.nodes)}", node(op_type, *map(self.values.get, names), **attributes)
        self.nodes.append(helper.make_node(op_type, names, [result], **attributes))
        (self.values[result],) = oracle(alone.model, alone.feed)
        self.unused = [name for name in self.unused if name not in names] + [result]
        return result

    def unary(self, x, shape):
        return self.add(
            self.pick(["Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Gelu", "LeakyRelu", "HardSwish", "Identity"]), x
        )

    def binary(self, x, shape):
        alike = [name for name in (*self.pool, x) if self.values[name].shape == shape]
        partial = [self.pick([1, extent]) for extent in shape][self.rng.integers(len(shape) + 1) :]
        other = self.pick([self.pick(alike), self.normal(partial)])
        if self.rng.random() < 0.15:
            return self.add("Div", x, 1 + np.abs(self.normal(partial)))
        return self.add(self.pick(["Add", "Add", "Mul", "Sub", "Max"]), *(x, other)[:: self.pick([1, -1])])

    def move(self, x, shape):
        dim = int(self.rng.integers(len(shape)))
        return self.pick(
            [
                lambda: self.add("Transpose", x, perm=self.rng.permutation(len(shape)).tolist()),
                lambda: self.add("Flatten", x, axis=dim),
                lambda: self.add("Reshape", x, [-1, *self.rng.permutation(shape)[1:]]),
                lambda: self.add("Expand", x, [2, *[1] * len(shape)] if len(shape) < 4 else [1]),
            ]
        )()

    def cut(self, x, shape):
        dim = int(self.rng.integers(len(shape)))
        start = self.rng.integers(-shape[dim], shape[dim])
        step = self.pick([1, 2, -1, -2])
        return self.pick(
            [
                lambda: self.add("Slice", x, [start], [99 * step], [dim], [step]),
                lambda: self.add("Concat", x, self.unary(x, shape), axis=dim),
                lambda: self.add("Gather", x, [start, 0], axis=dim),
                lambda: self.add("Pad", x, [1, 2], np.float32(0), [dim], mode=self.pick(["constant", "edge"])),
                lambda: self.add("CumSum", x, dim),
            ]
        )()

    def reduce(self, x, shape):
        op_type, dim = self.pick(["ReduceSum", "ReduceMax", "ReduceMean"]), self.rng.integers(len(shape))
        return self.add(op_type, x, [dim], keepdims=int(len(shape) < 3 or self.rng.random() < 0.5))

    def product(self, x, shape):
        y = self.add("MatMul", x, self.normal([shape[-1], self.rng.integers(1, 7)]) / 2)
        return self.add("Add", y, self.normal(self.values[y].shape[-1:])) if self.rng.random() < 0.5 else y

    def window(self, x, shape):
        if (rank := len(shape) - 2) < 1:
            return self.product(x, shape)
        window = {
            "pads": [1] * 2 * rank,
            "strides": [self.pick([1, 2])] * rank,
            "kernel_shape": [self.pick([2, 3])] * rank,
        }
        if self.rng.random() < 0.3:
            return self.add(self.pick(["MaxPool", "AveragePool"]), x, **window)
        y = self.add("Conv", x, self.normal([3, shape[1], *window["kernel_shape"]]) / 3, **window)
        statistics = [self.normal(3), self.normal(3), self.normal(3), 1 + np.abs(self.normal(3))]
        return self.add("BatchNormalization", y, *statistics) if self.rng.random() < 0.5 else y

    def normalize(self, x, shape):
        dim = self.pick([-1, int(self.rng.integers(len(shape)))])
        if self.rng.random() < 0.4:
            return self.add(self.pick(["Softmax", "LogSoftmax"]), x, axis=dim)
        centered = self.add("Sub", x, self.add("ReduceMean", x, [self.pick([dim, dim, 0])]))
        variance = self.add("ReduceMean", self.add("Mul", centered, centered), [dim])
        return self.add("Div", centered, self.add("Sqrt", self.add("Add", variance, np.float32(0.5))))

    def attend(self, x, shape):
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        scores = self.add("MatMul", x, self.add("Transpose", self.add("Tanh", x), perm=order))
        for _ in range(self.rng.integers(3)):
            scores = self.binary(scores, self.values[scores].shape)
        return self.add("MatMul", self.add("Softmax", scores, axis=self.pick([-1, -1, -2])), x)


def only_placement(passes):
    return [step for step in passes if isinstance(step, transforms.Offload)]


@pytest.mark.parametrize("program", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 4))])
@pytest.mark.checking("poison")
def test_optimizing_changes_no_result(program, device):
    graphs = [RandomGraph(GRAPHS_PER_PROGRAM * program + n) for n in range(GRAPHS_PER_PROGRAM)]
    models, feeds = [graph.model for graph in graphs], [graph.feed for graph in graphs]
    optimized, plain = (Batch(models, device, passes=passes).run(feeds) for passes in (None, only_placement))
    for graph, fast, slow in zip(graphs, optimized, plain, strict=True):
        for name, expected in zip(fast, oracle(graph.model, graph.feed), strict=True):
            what = f"{name} of\n{onnx.printer.to_text(graph.model.graph)}"
            # The absolute part is for results that cancel, and so keep only the rounding errors of their operands.
            bounds = {"rtol": 0, "atol": 1e-5 + 1e-4 * np.abs(expected).max(), "err_msg": what, "strict": True}
            np.testing.assert_allclose(fast[name], slow[name], **bounds)
            np.testing.assert_allclose(fast[name], expected, **bounds)
