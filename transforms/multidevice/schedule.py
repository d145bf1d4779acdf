"""The ``GPU_Multidevice`` schedule: iteration *g* of such a map runs on rank *g*."""

from collections.abc import Iterator
from typing import Any

import dace
from dace import dtypes, registry
from dace.codegen.target import TargetCodeGenerator
from dace.sdfg import nodes

from libnodes.errors import InputError
from libnodes.formulas import sizes

if not hasattr(dace.ScheduleType, "GPU_Multidevice"):
    dace.ScheduleType.register("GPU_Multidevice")
MULTIDEVICE = dace.ScheduleType.GPU_Multidevice

# These two tables are how DaCe lets a new schedule take part in its own inference.
dtypes.SCOPEDEFAULT_SCHEDULE[MULTIDEVICE] = dace.ScheduleType.GPU_Device
dtypes.SCOPEDEFAULT_STORAGE[MULTIDEVICE] = dace.StorageType.GPU_Global

#: The rank that runs a rank-local program.
RANK = sizes.symbol("__rank")


def is_multidevice(node: object) -> bool:
    return isinstance(node, nodes.MapEntry) and node.map.schedule == MULTIDEVICE


def is_sequential(node: object) -> bool:
    """Whether it is a map that can be a loop in rising order."""
    is_chosen = isinstance(node, nodes.MapEntry) and node.map.schedule == dace.ScheduleType.Sequential
    return is_chosen and all(sizes.is_static(step) and step > 0 for _, _, step in node.map.range)  # type: ignore[attr-defined]


@registry.autoregister_params(name="shoal_multidevice")
class _NeedsShoal(TargetCodeGenerator):
    """Tells someone who calls DaCe's compiler that it cannot start ranks."""

    def __init__(self, frame: Any, sdfg: dace.SDFG) -> None:
        frame.dispatcher.register_map_dispatcher(MULTIDEVICE, self)

    def preprocess(self, sdfg: dace.SDFG) -> None:
        raise InputError(
            f"{sdfg.name} has a GPU_Multidevice map, which DaCe alone cannot run. "
            "Compile it with shoal.compile(sdfg, devices=[...]), and call what that gives."
        )


def multidevice_maps(sdfg: dace.SDFG) -> list[tuple[nodes.MapEntry, dace.SDFGState]]:
    """The multi-device maps of ``sdfg`` and of the SDFGs nested in it."""
    return [(node, state) for node, state in sdfg.all_nodes_recursive() if is_multidevice(node)]


def map_of(state: dace.SDFGState) -> nodes.MapEntry | None:
    """A multi-device map of ``state``, if it has one."""
    return next(filter(is_multidevice, state.nodes()), None)


def enclosing_scopes(state: dace.SDFGState, node: nodes.Node) -> Iterator[nodes.EntryNode]:
    """The scopes around ``node``, innermost first, through nested SDFGs."""
    while True:
        if (scope := state.entry_node(node)) is not None:
            yield scope
            node = scope
        elif state.sdfg.parent is not None:
            node, state = state.sdfg.parent_nsdfg_node, state.sdfg.parent
        else:
            return


def mark(desc: dace.data.Data, key: str, value: str) -> None:
    """Notes something about where an array lives, in the property that DaCe has for that."""
    desc.location = desc.location | {key: value}


def make_resident(desc: dace.data.Data) -> None:
    mark(desc, "rank", RANK.name)


def is_resident(desc: dace.data.Data) -> bool:
    """Whether each rank has an array of its own under this name, so that none of it ever moves between ranks."""
    return bool(desc.location.get("rank") == RANK.name)
