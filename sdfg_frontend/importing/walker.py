"""Walks a graph and calls each node's lowering, or inlines the function that defines it."""

import functools
import inspect
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
import onnx_ir as ir

from libnodes.errors import InputError
from sdfg_frontend import operators  # noqa: F401  (which registers the lowerings)
from sdfg_frontend.importing import known, registry
from sdfg_frontend.importing.builder import Builder
from sdfg_frontend.importing.flow import Subgraph
from sdfg_frontend.importing.tensor import Tensor, Value
from sdfg_frontend.model import ValuesNeededError
from sdfg_frontend.reading import loading, schemas

Functions = Mapping[ir.OperatorIdentifier, ir.Function]

#: The operators that may read weights of int4 or uint4, and those that may read 8-bit floats.
_DEQUANTIZERS = ("DequantizeLinear", "GatherBlockQuantized")
_CONVERTERS = ("QuantizeLinear", "DequantizeLinear", "Cast")
_signature = functools.cache(inspect.signature)


def check_operators(model: ir.Model) -> None:
    """Raises InputError, naming all of them, if the model has operators that Shoal lacks."""
    newest = onnx.defs.onnx_opset_version()
    if (opset := model.opset_imports.get("", 0)) > newest:
        raise InputError(f"The model uses opset {opset}, and this onnx package knows up to {newest}. Upgrade onnx.")
    seen = set()

    def lacking(graph: ir.Graph | ir.Function, opsets: Mapping[str, int]) -> Iterator[str]:
        for node in graph.all_nodes():
            key = (node.domain, node.op_type, opsets.get(node.domain, 0))
            if registry.find(*key) is not None:
                continue
            if (function := model.functions.get(node.op_identifier())) is not None:
                if node.op_identifier() not in seen:
                    seen.add(node.op_identifier())
                    yield from lacking(function, {**opsets, **function.opset_imports})
            elif not schemas.is_function(*key):
                yield f"{node.domain}{'.' * bool(node.domain)}{node.op_type} (opset {key[2] or 'not declared'})"

    if missing := Counter(lacking(model.graph, model.opset_imports)):
        listed = "".join(f"\n  {name}: {count} node{'s' * (count > 1)}" for name, count in sorted(missing.items()))
        raise InputError(
            f"Shoal does not support these operators of the model:{listed}\n"
            "Export the model without them, or register lowerings for them. docs/operators.md says how, "
            "and lists the supported ones."
        )


class NodeError(InputError):
    """An error that names its node already."""


@dataclass
class Scope:
    """The values that a graph or a function's body can see."""

    g: Builder
    functions: Functions
    opsets: Mapping[str, int]
    values: ChainMap[ir.Value, Value] = field(default_factory=ChainMap)
    #: Inside a function: the attributes of the call, and the name of the node that makes it.
    attributes: Mapping[str, ir.Attr] = field(default_factory=dict)
    prefix: str = ""

    def value(self, value: ir.Value | None) -> Value:
        if value is None or not value.name:
            return None
        if value not in self.values:
            if value.const_value is None:
                raise InputError(f"nothing in the model gives the tensor {value.name!r}")
            self.values.maps[-1][value] = self.g.constant(loading.to_numpy(value.const_value), name=value.name)
        if isinstance(found := self.values[value], Tensor) and found.float8:
            raise InputError(
                f"the tensor {value.name!r} has the type {loading.FLOAT8[found.float8]}, which only "
                f"{', '.join(_CONVERTERS)} can read. Cast it to float16 first"
            )
        return found

    def _operand(self, node: ir.Node, value: ir.Value | None) -> Value:
        """Only operators that know of a widened tensor see it, so that none takes it for one of its stored type."""
        converts = node.op_type in _CONVERTERS and not node.domain
        if converts and value is not None and value in self.values:
            return self.values[value]
        readable = [
            *(loading.FOUR_BITS if node.op_type in _DEQUANTIZERS else ()),
            *(loading.FLOAT8 if converts else ()),
        ]
        if value is None or value.const_value is None or value.const_value.dtype not in readable:
            return self.value(value)
        if (key := ("widened", value)) not in self.g.computed:
            self.g.computed[key] = self._widened(value.const_value, value.name or "")
        return self.g.computed[key]

    def _widened(self, stored: ir.TensorProtocol, name: str) -> Tensor:
        tensor = self.g.constant(loading.widened(stored), name=name)
        tensor.was_4_bit = stored.dtype in loading.FOUR_BITS
        tensor.float8 = None if tensor.was_4_bit else stored.dtype
        return tensor

    def lower(self, graph: ir.Graph | ir.Function) -> None:
        """Raises ValuesNeededError only after it has looked at all that it can, to name as many inputs as it can."""
        needed: set[str] = set()
        waiting: set[ir.Value | None] = set()
        for node in graph:
            if waiting and waiting.intersection(_all_inputs(node)):
                waiting.update(node.outputs)
                continue
            try:
                self._lower(node)
            except ValuesNeededError as error:
                needed |= error.names
                waiting.update(node.outputs)
        if needed:
            raise ValuesNeededError(frozenset(needed))

    def _run(self, graph: ir.Graph | ir.Function, inputs: Sequence[Value]) -> list[Value]:
        g = self.g
        self.values.update(zip(graph.inputs, inputs, strict=False))
        outer = g.name, g.where, g.opset, g.wanted
        try:
            self.lower(graph)
        finally:
            g.name, g.where, g.opset, g.wanted = outer
        return list(map(self.value, graph.outputs))

    def _lower(self, node: ir.Node) -> None:
        g = self.g
        g.name = self.prefix + (node.name or next((value.name for value in node.outputs if value.name), ""))
        g.where = where = f"Node {g.name!r} ({node.op_type})"
        g.opset = self.opsets.get(node.domain, 0)
        g.wanted = wanted = [bool(value.uses() or value.is_graph_output()) for value in node.outputs]
        try:
            results = self._results(node)
            for position, value in enumerate(node.outputs):
                if position < len(results):
                    self.values[value] = results[position]
                elif wanted[position]:
                    raise InputError(f"Shoal does not support its output {value.name!r}")
        except (ValuesNeededError, NodeError):
            raise
        except InputError as error:
            raise NodeError(f"{where}: {str(error).rstrip('.')}.") from None
        except (ValueError, IndexError, ArithmeticError) as error:
            raise NodeError(f"{where} has operands or attributes that do not fit together: {error}.") from error

    def _results(self, node: ir.Node) -> Sequence[Value]:
        g, inputs = self.g, [self._operand(node, value) for value in node.inputs]
        attributes = {}
        for name, attribute in node.attributes.items():
            if not attribute.is_ref():
                attributes[name] = attribute
            elif given := self.attributes.get(str(attribute.ref_attr_name)):
                attributes[name] = ir.Attr(name, given.type, given.value)
        lowering = registry.find(node.domain, node.op_type, g.opset)
        if lowering is None and (function := self.functions.get(node.op_identifier())) is not None:
            return self._call(function, inputs, attributes)
        schemas.check(node, inputs, attributes, g.opset)
        if lowering is None:
            if (function := schemas.function_of(node, inputs, attributes, g.opset)) is None:
                # ONNX writes some bodies only for known sizes. Those of the first input are the likeliest to change.
                for x in reversed(inputs):
                    known.static(g, x.size if isinstance(x, Tensor) else 0)
                raise InputError("Shoal does not support it in this form")
            return self._call(function, inputs, attributes)
        if (
            (node.domain, node.op_type) == ("", "Constant")
            and "value" in attributes
            and attributes["value"].value.dtype in loading.FLOAT8
        ):
            return [self._widened(attributes["value"].value, g.name)]
        keywords = {name: self._keyword(attribute) for name, attribute in attributes.items()}
        try:
            _signature(lowering).bind(g, *inputs, **keywords)
        except TypeError as error:
            raise InputError(f"Shoal does not support this form of it: {error}") from None
        results = lowering(g, *inputs, **keywords)
        results = results if isinstance(results, tuple) else (results,)
        if not all(isinstance(result, Tensor | list | None) for result in results):
            raise InputError("its lowering must return a tensor, or a tuple of them")
        return results

    def _call(self, function: ir.Function, inputs: list[Value], attributes: Mapping[str, ir.Attr]) -> list[Value]:
        if len(inputs) > len(function.inputs):
            raise InputError(f"it has {len(inputs)} inputs, but its function takes {len(function.inputs)}")
        defaults = {name: attribute for name, attribute in function.attributes.items() if attribute.value is not None}
        opsets, prefix = {**self.opsets, **function.opset_imports}, f"{self.g.name}/"
        inner = Scope(self.g, self.functions, opsets, ChainMap(), {**defaults, **attributes}, prefix)
        return inner._run(function, [*inputs, *[None] * (len(function.inputs) - len(inputs))])

    def _keyword(self, attribute: ir.Attr) -> Any:
        if attribute.type == ir.AttributeType.TENSOR:
            return loading.to_numpy(attribute.value)
        if attribute.type != ir.AttributeType.GRAPH:
            return attribute.value
        graph = attribute.value

        def run(*inputs: Value) -> list[Value]:
            if len(inputs) != len(graph.inputs):
                raise InputError(f"its graph {attribute.name!r} takes {len(graph.inputs)} inputs, not {len(inputs)}")
            return replace(self, values=self.values.new_child())._run(graph, inputs)

        return Subgraph(run, len(graph.outputs))


def _all_inputs(node: ir.Node) -> Iterator[ir.Value | None]:
    yield from node.inputs
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            yield from attribute.value.outputs
            for inner in attribute.value:
                yield from _all_inputs(inner)
