"""Applies choices that are given by name, as a recipe holds them."""

import json
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import dace
from dace import subsets
from dace.sdfg import nodes
from dace.transformation.dataflow import MapFusionVertical, MapTiling

from libnodes import Operator
from libnodes.errors import InputError
from transforms.base import Pass
from transforms.multidevice.schedule import is_multidevice

BLOCK_SIZES = (32, 64, 128, 256, 512, 1024)
_SCHEDULES = ("Sequential", "CPU_Multicore", "GPU_Device")


class ChooseExpansions(Pass):
    """Sets expansions, and the block sizes of generated GPU kernels. Keys are nodes' names, or classes such as Conv.

    A choice for a class holds wherever it applies, and one for a node must apply. One that suits the ``imported`` graph
    but no longer this one gets a warning, since later versions fuse more. Run it after :class:`Offload`.
    """

    def __init__(self, expansions: Mapping[str, str], block_sizes: Mapping[str, int], imported: dace.SDFG) -> None:
        self._expansions, self._block_sizes, self._imported = expansions, block_sizes, _expansions_by_key(imported)

    def transform(self, sdfg: dace.SDFG) -> int:
        known = _expansions_by_key(sdfg)
        for key in dict.fromkeys([*self._expansions, *self._block_sizes]):
            if self._block_sizes.get(key, BLOCK_SIZES[0]) not in BLOCK_SIZES:
                raise InputError(f"The block size of {key!r} must be one of {list(BLOCK_SIZES)}.")
            if (wanted := self._expansions.get(key, "pure")) in known.get(key, ()):
                continue
            if wanted in self._imported.get(key, ()):
                warnings.warn(
                    f"The recipe's choice for {key!r} has no effect, since that is now a part of another node. "
                    "Remove it, or tune again.",
                    stacklevel=1,
                )
            elif key in known:
                raise InputError(f"{key!r} has no expansion {wanted!r}. Use one of: {', '.join(known[key])}.")
            else:
                raise InputError(f"The recipe names {key!r}, which is no node here. `shoal inspect` lists the nodes.")
        for node, state in _operators(sdfg):
            kind = type(node).__name__
            own, common = self._expansions.get(node.origin), self._expansions.get(kind)
            if own in node.implementations and len(node.implementations) > 1:  # a copy may bear the same name
                node.implementation = own
            elif common and node.obstacle(state, common) is None:
                node.implementation = common
            node.block_size = int(self._block_sizes.get(node.origin, self._block_sizes.get(kind, node.block_size)))
        return len(self._expansions) + len(self._block_sizes)


def _operators(sdfg: dace.SDFG) -> list[tuple[Operator, dace.SDFGState]]:
    return [(node, state) for node, state in sdfg.all_nodes_recursive() if isinstance(node, Operator)]


def _expansions_by_key(sdfg: dace.SDFG) -> dict[str, dict[str, None]]:
    found: dict[str, dict[str, None]] = {}
    for node, _ in _operators(sdfg):
        for key in (node.origin, type(node).__name__):
            found.setdefault(key, {}).update(dict.fromkeys(node.implementations))
    return found


def named_maps(sdfg: dace.SDFG) -> dict[str, tuple[nodes.MapEntry, dace.SDFGState]]:
    """The maps that are outermost on a device, by their labels. A label that repeats gets #2, #3 and so on."""
    found, seen = {}, Counter[str]()
    for node, state in sdfg.all_nodes_recursive():
        if isinstance(node, nodes.MapEntry) and not is_multidevice(node):
            outer = dace.transformation.helpers.get_parent_map(state, node)
            if outer is None or is_multidevice(outer[0]):
                seen[node.label] += 1
                found[node.label + f"#{seen[node.label]}" * (seen[node.label] > 1)] = (node, state)
    return found


class ScheduleMaps(Pass):
    """Fuses maps if asked to, and then gives those of :func:`named_maps` an ``order`` of their parameters, a
    ``schedule``, a ``block`` of GPU threads and a ``tile``."""

    def __init__(self, maps: Mapping[str, Mapping[str, Any]], fuse: bool = False) -> None:
        self._maps, self._fuse = maps, fuse

    def transform(self, sdfg: dace.SDFG) -> int:
        count = sdfg.apply_transformations_repeated(MapFusionVertical) if self._fuse else 0
        found = named_maps(sdfg)
        for name, choices in self._maps.items():
            if name not in found:
                raise InputError(f"The recipe names the map {name!r}. The maps here are {list(found)}.")
            _check(name, found[name][0].map, choices)
            _schedule(*found[name], choices)
        return count + len(self._maps)


def _check(name: str, loops: nodes.Map, choices: Any) -> None:
    def are_sizes(value: Any, count: int) -> bool:
        return isinstance(value, list) and len(value) == count and all(type(n) is int and n > 0 for n in value)

    forms = {
        "order": (
            f"an order of {loops.params}",
            lambda v: isinstance(v, list) and sorted(map(str, v)) == sorted(loops.params),
        ),
        "schedule": (f"one of {list(_SCHEDULES)}", lambda v: v in _SCHEDULES),
        "block": (
            "three sizes, with at most 1024 threads in all",
            lambda v: are_sizes(v, 3) and v[0] * v[1] * v[2] <= 1024,
        ),
        "tile": (f"{len(loops.params)} sizes", lambda v: are_sizes(v, len(loops.params))),
    }
    if not isinstance(choices, dict) or not choices.keys() <= forms.keys():
        raise InputError(f"The recipe gives the map {name!r} {json.dumps(choices)}. It may set: {', '.join(forms)}.")
    for key, value in choices.items():
        if not forms[key][1](value):
            raise InputError(f"The {key} of the map {name!r} must be {forms[key][0]}, not {json.dumps(value)}.")


def _schedule(entry: nodes.MapEntry, state: dace.SDFGState, choices: Mapping[str, Any]) -> None:
    loops = entry.map
    if "order" in choices:
        loops.range = subsets.Range([loops.range[loops.params.index(name)] for name in choices["order"]])
        loops.params = list(choices["order"])
    if "schedule" in choices:
        loops.schedule = getattr(dace.ScheduleType, choices["schedule"])
    if "block" in choices:
        loops.gpu_block_size = choices["block"]
    if "tile" in choices:
        MapTiling.apply_to(state.sdfg, {"tile_sizes": tuple(choices["tile"])}, map_entry=entry, save=False)
        loops.schedule = dace.ScheduleType.Sequential  # the map over the tiles has taken its schedule
