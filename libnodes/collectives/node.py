"""The base of the nodes that talk to other ranks."""

from typing import Any

import dace
from dace.sdfg import nodes
from dace.transformation.transformation import ExpandTransformation

from libnodes import postponed
from libnodes.collectives.transport import ENVIRONMENTS
from libnodes.dace_internals import KeepsItsExpansion
from libnodes.formulas import sizes

#: The number of ranks that the program runs on. The launcher gives it its value.
RANKS = sizes.symbol("num_ranks")


class Communication(KeepsItsExpansion, nodes.LibraryNode):
    """A node with one implementation per transport. All such nodes of a program must use the same one."""

    bridges_storage = True
    default_implementation = "pure"

    def lower(self, state: dace.SDFGState, environment: Any) -> nodes.Tasklet | dace.SDFG:
        """What the node expands to, in one of :data:`libnodes.collectives.transport.ENVIRONMENTS`."""
        raise NotImplementedError

    def expand(self, state_or_sdfg: Any, state_or_impl: Any = None, **kwargs: Any) -> str:
        """As in DaCe, but inside a multi-device map a node for which nobody chose waits for the devices."""
        is_open = isinstance(state_or_sdfg, dace.SDFGState) and state_or_impl is None and self.implementation is None
        if is_open and postponed.is_in_multidevice_map(state_or_sdfg, self):
            postponed.postpone(state_or_sdfg, self)
            return "postponed"
        return super().expand(state_or_sdfg, state_or_impl, **kwargs)

    def has_side_effects(self, sdfg: dace.SDFG) -> bool:
        # Other ranks wait for this node, so it must be neither dropped nor reordered.
        return True

    @property
    def free_symbols(self) -> set[str]:
        values = (item for _, value in self.properties() for item in (value if isinstance(value, tuple) else [value]))
        return super().free_symbols | sizes.names(*values)


def in_stream(code: str, desc: dace.data.Data) -> str:
    """``code``, which touches the array ``desc``, in the form in which DaCe leaves it on the program's GPU stream."""
    on_gpu = desc.storage == dace.StorageType.GPU_Global
    return f"shoal::ranks::check_stream(__dace_current_stream);\n{code}" if on_gpu else code


def expansions(node_name: str) -> dict[str, type[ExpandTransformation]]:
    """The ``implementations`` of a node class. DaCe ties each expansion class to a single node class."""

    def expansion(environment: Any) -> type[ExpandTransformation]:
        members = {
            "environments": [environment],
            "expansion": staticmethod(lambda node, state, sdfg: node.lower(state, environment)),
        }
        name = f"Expand{node_name}{environment.transport.name}"
        return dace.library.expansion(type(name, (ExpandTransformation,), members))

    return {environment.transport.name: expansion(environment) for environment in ENVIRONMENTS}
