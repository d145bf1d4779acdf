"""Expansions that make one call into a vendor's library, through ``support/include/vendor.h``."""

from collections.abc import Sequence
from typing import Any, Self

import dace
from dace.sdfg import nodes
from dace.sdfg.scope import is_devicelevel_gpu

from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Operand, Operands
from libnodes.operator import Expansion

#: As in ``vendor.h``.
MAX_RANK = 8


def list_cpp(values: Sequence[Size]) -> str:
    return "{" + ", ".join(str(v) if sizes.is_static(v) else f"int64_t({sizes.to_cpp(v)})" for v in values) + "}"


def tensor_cpp(operand: Operand | None) -> str:
    """The ``shoal::Tensor`` for ``operand``, or the absent one."""
    if operand is None:
        return "{}"
    layout = f"{list_cpp(operand.shape)}, {list_cpp(operand.strides)}"
    return f"{{{operand.connector}, shoal::Type::{operand.dtype}, {layout}, {str(operand.constant).lower()}}}"


class VendorExpansion(Expansion):
    """Calls ``function`` of the support library of ``environments[0]``. Any strides will do."""

    function: str
    #: The connectors whose tensors the function takes after the node's own arguments, in order.
    tensors: tuple[str, ...]
    types: tuple[str, ...] = ("float32", "float16", "bfloat16")
    #: The connectors whose type may differ from the result's.
    mixed: tuple[str, ...] = ()

    @classmethod
    def using(cls, environment: type, node_name: str, **members: Any) -> type[Self]:
        """This expansion for one class of nodes, with the library of ``environment``."""
        return cls.of(node_name, environment.__name__, environments=[environment], **members)

    @classmethod
    def arguments(cls, node: Any, operands: Operands) -> list[str]:
        """The C++ for what the function needs to know of ``node``."""
        raise NotImplementedError

    @classmethod
    def limit(cls, node: Any, operands: Operands) -> str | None:
        """What the vendor cannot do of ``node``'s own attributes."""
        return None

    @classmethod
    def has_types(cls, operands: Operands) -> bool:
        others = {operands[connector].dtype for connector in cls.mixed if connector in operands}
        found = {operand.dtype for connector, operand in operands.items() if connector not in cls.mixed}
        return len(found) == 1 and found <= set(cls.types) and "float64" not in others

    @classmethod
    def obstacle(cls, node: Any, state: dace.SDFGState) -> str | None:
        library, operands = cls.environments[0].library, node.kernel_operands(node.operands(state))
        if node.on_gpu(state) != library.on_gpu:
            return f"{library.name} needs its operands on the {'GPU' if library.on_gpu else 'CPU'}"
        if library.on_gpu and is_devicelevel_gpu(state.sdfg, state, node):
            return f"{library.name} cannot be called from inside a kernel"
        if not cls.has_types(operands):
            return f"{library.name} needs all operands to be one of {', '.join(cls.types)}"
        if len(operands[RESULT].shape) > MAX_RANK:
            return f"{library.name} takes at most {MAX_RANK} dimensions"
        return cls.limit(node, operands) or library.missing()

    def apply(self, state: dace.SDFGState, sdfg: dace.SDFG, *args: Any, **kwargs: Any) -> None:
        self.matched(state)
        super().apply(state, sdfg)

    @classmethod
    def expansion(cls, node: Any, state: dace.SDFGState, sdfg: dace.SDFG) -> nodes.Tasklet:
        library, given = cls.environments[0].library, node.operands(state)
        operands = node.kernel_operands(given)
        arguments = [
            f"*__state->{library.field}",
            *(["__dace_current_stream"] if library.on_gpu else []),
            *cls.arguments(node, operands),
            *(tensor_cpp(operands.get(connector)) for connector in cls.tensors),
            *node.more_arguments(given),
        ]
        code = f"shoal::{library.namespace}::{cls.function}(\n    " + ",\n    ".join(arguments) + ");"
        types = {name: dace.pointer(sdfg.arrays[edge.data.data].dtype) for name, edge in node.edges(state).items()}
        result = {RESULT: types.pop(RESULT)}
        return nodes.Tasklet(node.label, types, result, code, dace.Language.CPP, side_effects=False)
