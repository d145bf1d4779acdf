"""``program.plan`` of a DaCe program: what is split, what runs whole, and what each array costs each rank."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dace

from libnodes.collectives import RANKS, Synchronize
from libnodes.formulas import sizes
from shoal._compiler.build import Build
from transforms.multidevice.schedule import RANK
from transforms.multidevice.shards import can_evaluate

#: The value of a size that no call has given, and that the split did not depend on.
_ASSUMED = 1024
_LONGEST_LIST = 12


@dataclass(frozen=True)
class ArrayPlan:
    #: The dimension whose rows the ranks own, if Shoal chose one.
    dim: int | None
    #: For each rank. An argument that a rank reads where it lies takes none.
    bytes_held: list[int]
    bytes_sent: list[int]
    #: If it is cut into blocks, the number of ranks along each of its first dimensions.
    grid: tuple[int, ...] = ()


@dataclass(frozen=True)
class ProgramPlan:
    """Statements go by the array that they write. ``print`` it."""

    ranks: int
    split: list[str]
    #: Why each of the others is not split, and their estimated share of all the work.
    whole: dict[str, str]
    whole_share: float
    arrays: dict[str, ArrayPlan]
    #: Those of the last call, or else the assumed ones.
    sizes: dict[str, int]
    was_called: bool

    def __str__(self) -> str:
        values = "".join(f", {name} = {value}" for name, value in self.sizes.items())
        lines = [f"{self.ranks} ranks, {'in the last call' if self.was_called else 'before any call'}{values}"]
        lines += [f"Split: {_listed(self.split)}"] * bool(self.split)
        for why in dict.fromkeys(self.whole.values()):
            lines.append(f"Whole, as {why}: {_listed([name for name in self.whole if self.whole[name] == why])}")
        lines.append(f"{'array':20} {'dim':>4} {'most bytes held':>16} {'most bytes sent':>16}")
        rows = sorted(self.arrays.items(), key=lambda pair: (-max(pair[1].bytes_sent), -max(pair[1].bytes_held)))
        for name, found in rows[:_LONGEST_LIST]:
            dim = "x".join(map(str, found.grid)) or ("" if found.dim is None else found.dim)
            lines.append(f"{name[-20:]:20} {dim:>4} {max(found.bytes_held):16,} {max(found.bytes_sent):16,}")
        return "\n".join(lines + [f"and {len(rows) - _LONGEST_LIST} more"] * (len(rows) > _LONGEST_LIST))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_LONGEST_LIST]) + f" and {len(names) - _LONGEST_LIST} more" * (len(names) > _LONGEST_LIST)


def _outcome(build: Build) -> dict[str, Any]:
    """What :class:`transforms.SplitStatements` noted. It does not run where the user wrote multi-device maps."""
    maps = [[found.label, 1] for found in build.lowered.maps]
    whole = [] if maps else [["the program", 1, "it has no multi-device map, and SplitStatements made none"]]
    return build.interface.get("split") or {"dims": {}, "assumed": {}, "split": maps, "whole": whole}


def complaint(build: Build) -> str | None:
    """A warning if several ranks have little to share."""
    whole = _outcome(build)["whole"]
    if len(build.parts) == 1 or (share := sum(share for _, share, _ in whole)) <= 0.5:
        return None
    return (
        f"About {share:.0%} of the work is not split over the {len(build.parts)} devices. The largest part is "
        f"{whole[0][0]}, as {whole[0][2]}. Print `program.plan` for the rest, or use one device."
    )


def plan_of(build: Build, symbols: Mapping[str, int] | None, sent: Sequence[Sequence[int]]) -> ProgramPlan:
    """``symbols`` are those of the last call, and ``sent`` has each rank's bytes by the number of the array."""
    outcome, sdfg, ranks = _outcome(build), build.sdfg, len(build.parts)
    users = {safe: own for own, safe in build.interface["renamed"].items()}
    given = {name: int(value) for name, value in (outcome["assumed"] if symbols is None else symbols).items()}
    tracked = {
        edge.data.data: node
        for state in sdfg.states()
        for node in state.nodes()
        if isinstance(node, Synchronize)
        for edge in state.out_edges_by_connector(node, "_out")
    }
    own = {RANK.name, RANKS.name, *build.lowered.derived}
    shown: dict[str, int] = {}

    def number(size: sizes.Size, known: Mapping[str, int]) -> int:
        values = {name: known.get(name, _ASSUMED) for name in sizes.names(size)}
        shown.update({users.get(name, name): value for name, value in values.items() if name not in own})
        with contextlib.suppress(OverflowError):  # of an assumed exponent
            return int(sizes.evaluate(size, values)) if can_evaluate(size) else 0
        return 0

    each = [{**given, RANK.name: rank, RANKS.name: ranks} for rank in range(ranks)]
    for known in each:
        for name, size in build.lowered.derived.items():
            known[name] = number(size, known)
    arrays = {}
    for name, desc in sdfg.arrays.items():
        if type(desc) is dace.data.Array or name in tracked:
            node = tracked.get(name)
            held = [max(number(desc.total_size, known), 0) * desc.dtype.bytes * desc.transient for known in each]
            counts = [row[node.array_id] if node and node.array_id < len(row) else 0 for row in sent]
            name = node.array if node else name
            arrays[users.get(name, name)] = ArrayPlan(
                outcome["dims"].get(name), held, counts, tuple(outcome.get("grids", {}).get(name, ()))
            )
    return ProgramPlan(
        ranks,
        [users.get(name, name) for name, _ in outcome["split"]],
        {users.get(name, name): why for name, _, why in reversed(outcome["whole"])},
        sum(share for _, share, _ in outcome["whole"]),
        arrays,
        dict(sorted(shown.items())),
        symbols is not None,
    )
