"""Collects many drawn cases into one model, since each build takes seconds."""

import re
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import shoal
import transforms
from libnodes.nodes.staged import Staged
from tests.libnodes.references import ACTIVATIONS
from tests.models import assert_close

#: As shares of the largest output. Halves are rounded once or twice, after accumulation in float32.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2, "int8": 0, "uint8": 0}
TOLERANCES |= {"tf32": 2e-3, "fp16": 3e-3, "bf16": 2e-2}  # where the operands are rounded too


def expansions(on_gpu):
    """The parameters (device, expansion, whether layouts are optimized) for a node whose GPU expansion is named."""
    on_cpu = [("cpu", "pure", True), ("cpu", "oneDNN", True), ("cpu", "oneDNN", False)]
    gpu = [("cuda", "pure", True), ("cuda", on_gpu, True), ("cuda", on_gpu, False)]
    return pytest.mark.parametrize(
        ("device", "expansion", "lays_out"), [*on_cpu, *(pytest.param(*p, marks=pytest.mark.gpu) for p in gpu)]
    )


class Case(NamedTuple):
    value: np.ndarray
    dtype: np.dtype
    what: str
    #: The names of its ONNX nodes.
    nodes: list[str]
    #: The expansions that do not apply to it.
    declines: tuple[str, ...]


class Cases:
    """Values are pairs of a tensor's name and what it should hold, in float64."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.weights, self.inputs, self.expected = [], {}, {}, {}
        self.dtype = np.dtype(np.float32)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def integers(self, low, high, count):
        return self.rng.integers(low, high + 1, count).tolist()

    def begin(self, *dtypes):
        name = self.pick(*dtypes)
        self.dtype = np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)

    def given(self, value, constant):
        name, value = f"given{len(self.inputs) + len(self.weights)}", np.asarray(value).astype(self.dtype)
        (self.weights if constant else self.inputs)[name] = value
        return name, value.astype(np.float64)

    def integer_list(self, *values):
        name = f"given{len(self.inputs) + len(self.weights)}"
        return name, self.weights.setdefault(name, np.array(values, np.int64))

    def random(self, shape, constant=False, scale=1.0):
        return self.given(self.rng.standard_normal(shape) * scale, constant)

    def apply(self, op_type, function, *inputs, **attributes):
        name = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, [name for name, _ in inputs], [name], name, **attributes))
        return name, function(*(value for _, value in inputs))

    def epilogue(self, y):
        if self.pick(False, True):
            y = self.apply("Add", np.add, y, self.random(y[1].shape))
        if self.pick(False, True, True):
            op_type, attributes, limits, function = self.pick(*ACTIVATIONS)
            limits = [self.given(limit, True) for limit in limits]
            y = self.apply(op_type, lambda x, *_: function(x), y, *limits, **attributes)
        return y

    def window(self, rank, fits_padding=False):
        """A spatial shape, a kernel, and the attributes that all windows have."""
        kernel, dilations = self.integers(1, 4, rank), self.integers(1, self.pick(1, 1, 3), rank)
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
        attributes = {"strides": self.integers(1, self.pick(1, 3), rank), "dilations": dilations}
        if self.pick(False, True, True):
            attributes["pads"] = [int(self.rng.integers(k if fits_padding else k + 2)) for k in kernel * 2]
        else:
            attributes["auto_pad"] = self.pick("SAME_UPPER", "SAME_LOWER", "VALID")
        return (
            [span + more for span, more in zip(spans, self.integers(0, 12 // rank, rank), strict=True)],
            kernel,
            attributes,
        )

    def expect(self, y, what, declines=()):
        """Ends a case, of the nodes since the last one."""
        own = [node.name for node in self.nodes[sum(len(case.nodes) for case in self.expected.values()) :]]
        self.expected[y[0]] = Case(y[1], self.dtype, f"{self.dtype} {what}", own, tuple(declines))

    def model(self):
        def declared(name, shape, dtype):
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)

        graph = helper.make_graph(
            self.nodes,
            "cases",
            [declared(name, value.shape, value.dtype) for name, value in self.inputs.items()],
            [declared(name, case.value.shape, case.dtype) for name, case in self.expected.items()],
            [onnx.numpy_helper.from_array(value, name) for name, value in self.weights.items()],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 24)])

    def check(self, kind, device, expansion, lays_out=True, precision=None):
        """Runs all cases. Each has nodes of the class ``kind``, which take ``expansion`` unless it declines."""

        def without_layouts(passes):
            return [p for p in passes if not isinstance(p, transforms.ChannelsLast | transforms.LayOutMatrices)]

        options = {"devices": device, "precision": precision, "passes": None if lays_out else without_layouts}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kind, "default_implementation", expansion)
            with shoal.compile(self.model(), **options) as program:
                self.check_expansions(program.sdfg, kind, expansion)
                # The first call makes plans, and later ones reuse them.
                wrong = [what for _ in range(3) for what in self.differences(program.run(self.inputs), precision)]
        assert not wrong, "\n".join(dict.fromkeys(wrong))

    def check_expansions(self, sdfg, kind, expansion):
        chosen = {node.origin: node.implementation for node, _ in sdfg.all_nodes_recursive() if isinstance(node, kind)}
        if expansion == "pure" and issubclass(kind, Staged):  # its stages have taken its place
            assert not chosen
            return
        for case in self.expected.values():
            (used,) = {chosen[name] for name in case.nodes if name in chosen}
            assert (used == expansion) == (expansion not in case.declines), f"{case.what} takes {used}"
        assert any(used == expansion for used in chosen.values())

    def check_every_candidate(self, kind, expansion, capfd):
        """Runs all cases on the GPU with each candidate of the node that has the most, and gives the names of all."""
        names, wrong, number, count = set(), [], 0, 1
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SHOAL_VERBOSE", "1")
            while number < count:
                patch.setenv("SHOAL_CANDIDATE", str(number))
                try:
                    self.check(kind, "cuda", expansion)
                except AssertionError as error:
                    wrong.append(f"With candidate {number}: {error}")
                taken = re.findall(r": ([^:]*), candidate \d+ of (\d+)$", capfd.readouterr().err, re.MULTILINE)
                names |= {name for name, _ in taken}
                number, count = number + 1, max([count, *(int(total) for _, total in taken)])
        assert not wrong, "\n".join(wrong)
        return names

    def differences(self, results, precision):
        for name, (value, dtype, what, *_) in self.expected.items():
            assert results[name].dtype == dtype
            try:
                assert_close(results[name], value, TOLERANCES[precision or dtype.name])
            except AssertionError:
                found, wanted = results[name].astype(float).ravel(), value.ravel()
                errors = np.where((found == wanted) | np.isnan(found) & np.isnan(wanted), 0, abs(found - wanted))
                yield f"{what}: {found[errors.argmax()]} for {wanted[errors.argmax()]}"
