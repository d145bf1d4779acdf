"""Small models with their inputs and right results, checked many at a time."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from tests.models import assert_close
from tests.sdfg_frontend.batches import Batch


@dataclass
class Case:
    """``expected`` lists the outputs. Without it, ONNX Runtime gives them."""

    model: onnx.ModelProto
    feed: dict
    expected: list | None = None
    tolerance: float = 1e-5

    def gives(self, *expected, tolerance=1e-5):
        self.expected, self.tolerance = list(expected), tolerance
        return self


class Constant:
    """Marks an operand as an initializer."""

    def __init__(self, value, dtype=None):
        self.value = np.asarray(value, dtype)


def floats(values, dtype=np.float32):
    return np.array(values, dtype)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def node(op_type, *operands, opset=21, outputs=1, is_open=False, domain="", **attributes):
    """The case of one node. With ``is_open``, the sizes of its inputs are symbols."""
    names = ["" if operand is None else f"x{n}" for n, operand in enumerate(operands)]
    pairs = list(zip(names, operands, strict=True))
    feed = {name: np.asarray(x) for name, x in pairs if name and not isinstance(x, Constant)}
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [f"{name}_{dim}" for dim in range(x.ndim)] if is_open else x.shape,
        )
        for name, x in feed.items()
    ]
    results = [f"y{n}" for n in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **attributes)],
        f"{op_type} {opset} {[np.shape(getattr(x, 'value', x)) for x in operands]} {attributes}",
        inputs,
        list(map(helper.make_empty_tensor_value_info, results)),
        [onnx.numpy_helper.from_array(x.value, name) for name, x in pairs if isinstance(x, Constant)],
    )
    opsets = [helper.make_opsetid(name, version) for name, version in ({domain: 1} | {"": opset}).items()]
    return Case(helper.make_model(graph, opset_imports=opsets, ir_version=10), feed)


def oracle(model, feed):
    """ONNX Runtime's outputs, in order. Its own fusions are off, since some of them change results."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(None, feed)


def assert_same(found, expected, tolerance=1e-5, what=""):
    """Integers must be equal, and floats close."""
    if isinstance(expected, np.ndarray):
        assert found.dtype == expected.dtype, what
    if found.dtype.kind in "biu":
        assert found.shape == np.shape(expected), what
        np.testing.assert_array_equal(found, np.array(expected, found.dtype), err_msg=what)
    else:
        assert_close(found, expected, tolerance, what)


def check(cases, device, **options):
    """Runs the cases as one program, and reports all that differ."""
    cases, wrong = list(cases), []
    assert cases
    expected = [case.expected or oracle(case.model, case.feed) for case in cases]
    results = Batch([case.model for case in cases], device, **options).run([case.feed for case in cases])
    for case, outputs, wanted in zip(cases, results, expected, strict=True):
        try:
            for found, right in zip(outputs.values(), wanted, strict=True):
                assert_same(found, right, case.tolerance)
        except AssertionError as error:
            wrong.append(f"{case.model.graph.name}: {' '.join(str(error).split())[:400]}")
    assert not wrong, "\n".join(wrong)
