"""Factorizations, by LAPACK on a CPU and by cuSOLVER on a GPU."""

from typing import Any

import dace.library
from dace import properties
from dace.sdfg import nodes

from libnodes.codegen.vendor import tensor_cpp
from libnodes.environments import CuSOLVER, OpenBLAS
from libnodes.operator import Expansion, Operator
from libnodes.postponed import replace_node

STATUS = "_status"


@dace.library.expansion
class ExpandLapack(Expansion):
    def apply(self, state: dace.SDFGState, sdfg: dace.SDFG, *args: Any, **kwargs: Any) -> None:
        node = self.matched(state)
        edges, operands = Operator.edges(node, state), Operator.operands(node, state)
        on_gpu = sdfg.arrays[edges[STATUS].data.data].storage == dace.StorageType.GPU_Global
        environment = CuSOLVER if on_gpu else OpenBLAS
        library = environment.library
        matrices = [tensor_cpp(operands[name]) for name in sorted(node.out_connectors.keys() - {STATUS})]
        arguments = [f"*__state->{library.field}", *["__dace_current_stream"] * on_gpu, *matrices, STATUS]
        code = f"shoal::{library.namespace}::{node.function}({', '.join(arguments)});"
        types = {name: dace.pointer(sdfg.arrays[edge.data.data].dtype) for name, edge in edges.items()}
        ends = ({name: types[name] for name in side} for side in (node.in_connectors, node.out_connectors))
        tasklet = nodes.Tasklet(node.label, *ends, code, dace.Language.CPP, side_effects=False)
        tasklet.environments = {environment.full_class_path()}
        replace_node(state, node, tasklet)


@dace.library.node
class Lapack(nodes.LibraryNode):
    """Works in place on whole gapless arrays, which hold the transposes of its matrices. See ``vendor.h``.

    Each is on an input such as ``_a_in`` and on the output ``_a``. ``_status`` gets an int32 that is 0 on success.
    """

    implementations = {"LAPACK": ExpandLapack}
    default_implementation = "LAPACK"

    function = properties.Property(dtype=str, default="cholesky", choices=["cholesky", "solve"])

    def __init__(self, function: str) -> None:
        matrices = ["_a", "_b"] if function == "solve" else ["_a"]
        inputs, outputs = dict.fromkeys(f"{name}_in" for name in matrices), dict.fromkeys([*matrices, STATUS])
        super().__init__(function, inputs=inputs, outputs=outputs)
        self.function = function
