"""One ONNX graph with its inputs at several sizes: how to show it, check it, shrink it and join it with others."""

import dataclasses
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.sdfg_frontend.cases import oracle

#: The open size that the graphs of one build share, so that they can be split by it together.
BATCH = "batch"


@dataclass(frozen=True)
class Node:
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Graph:
    #: Decides the options with which each node is split.
    seed: int
    #: One of ``tests.fuzz.graph_builds.WAYS``. The graphs of a build share it.
    way: str
    #: The declared shape of each input, in which a string is an open size.
    inputs: dict[str, tuple]
    weights: dict[str, np.ndarray]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    #: For each call, the value of every tensor. Those that nodes compute are ONNX Runtime's.
    values: tuple[dict[str, np.ndarray], ...]

    def __str__(self):
        shapes = [{name: values[name].shape for name in self.inputs} for values in self.values]
        text = onnx.printer.to_text(joined([self], prefixed=False).graph)
        return f"graph {self.seed}, built as {self.way!r}, called with {shapes}\n{text}"

    def mismatch(self, call, results):
        """How ``results`` differ from those of call number ``call``, or None."""
        values = self.values[call]
        # The absolute part is for results that cancel, and so keep only the rounding errors of their operands.
        floor = 2e-6 * max(np.abs(x).max(initial=1) for x in values.values() if x.dtype.kind == "f")
        for name in self.outputs:
            found, right = results[name], values[name]
            if (found.shape, found.dtype) != (right.shape, right.dtype):
                return f"{name} in call {call} is {found.dtype}{found.shape}, not {right.dtype}{right.shape}"
            if right.dtype.kind == "f":
                is_right = np.abs(found - right) <= floor + 1e-4 * np.abs(right).max(initial=0)
            else:
                is_right = found == right
            if not is_right.all():
                wrong = np.argwhere(~is_right)
                first = tuple(wrong[0].tolist())
                return (
                    f"{name} in call {call} differs in {len(wrong)} of {right.shape}: "
                    f"at {first} it is {found[first]}, not {right[first]}"
                )
        return None

    def smaller(self):
        """The graph with one output, with an earlier result as its output, or with a result as an input."""
        results = [name for node in self.nodes for name in node.outputs if self.values[0][name].dtype.kind == "f"]
        variants = [self._pruned(outputs=(name,)) for name in dict.fromkeys([*results, *self.outputs])]
        for name in (name for name in results if name not in self.outputs):
            sizes = zip(*(values[name].shape for values in self.values), strict=True)
            shape = tuple(n[0] if len(set(n)) == 1 else self._name_of(n, f"{name}_{d}") for d, n in enumerate(sizes))
            if all(node.outputs == (name,) for node in self.nodes if name in node.outputs):
                variants.append(self._pruned(inputs=self.inputs | {name: shape}))
        return sorted((variant for variant in variants if variant._weight < self._weight), key=lambda g: g._weight)

    @property
    def _weight(self):
        return len(self.nodes), len(self.outputs)

    def _name_of(self, sizes, otherwise):
        """The open size that has ``sizes`` in the calls."""
        for name, shape in self.inputs.items():
            for dim, extent in enumerate(shape):
                if isinstance(extent, str) and tuple(values[name].shape[dim] for values in self.values) == sizes:
                    return extent
        return otherwise

    def _pruned(self, **changes):
        graph = dataclasses.replace(self, **changes)
        needed, nodes = set(graph.outputs), []
        for node in reversed(graph.nodes):
            if needed & set(node.outputs) - graph.inputs.keys():
                needed.update(node.inputs)
                nodes.insert(0, node)
        inputs, weights = ({n: x for n, x in table.items() if n in needed} for table in (graph.inputs, graph.weights))
        return dataclasses.replace(graph, inputs=inputs, weights=weights, nodes=tuple(nodes))


def joined(graphs, prefixed=True):
    """One model of all ``graphs``. The names in graph n, and its open sizes but the batch, start with ``gn_``."""
    nodes, inputs, outputs, weights = [], [], [], []
    for number, graph in enumerate(graphs):

        def own(name, prefix=f"g{number}_" * prefixed):
            return name and (name if name == BATCH else prefix + name)

        for node in graph.nodes:
            sides = (list(map(own, names)) for names in (node.inputs, node.outputs))
            nodes.append(helper.make_node(node.op_type, *sides, own(node.outputs[0]), **node.attributes))
        for name, shape in graph.inputs.items():
            dtype = helper.np_dtype_to_tensor_dtype(graph.values[0][name].dtype)
            inputs.append(
                helper.make_tensor_value_info(own(name), dtype, [own(n) if n == str(n) else n for n in shape])
            )
        outputs += (helper.make_empty_tensor_value_info(own(name)) for name in graph.outputs)
        weights += (numpy_helper.from_array(value, own(name)) for name, value in graph.weights.items())
    graph = helper.make_graph(nodes, "drawn", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def computed(node, values):
    """What ONNX Runtime makes of ``node``, given ``values`` by name."""
    operands = {name: values[name] for name in node.inputs if name}
    shapes = {name: x.shape for name, x in operands.items()}
    alone = Graph(0, "", shapes, {}, (node,), node.outputs, (operands,))
    return dict(zip(node.outputs, oracle(joined([alone], prefixed=False), operands), strict=True))
