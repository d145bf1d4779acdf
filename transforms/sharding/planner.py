"""Makes a plan for a strategy, or searches the strategies and meshes for the fastest plan that fits."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator, Sequence

import dace

from libnodes.errors import InputError
from libnodes.formulas import sizes
from transforms.sharding import strategies
from transforms.sharding.annotations import Annotations
from transforms.sharding.cost import Estimate
from transforms.sharding.hardware import Hardware
from transforms.sharding.network import Network
from transforms.sharding.plan import Placement, Plan
from transforms.sharding.stages import pipelines
from transforms.sharding.strategies import Splits

STRATEGIES = ("auto", "data", "tensor", "spatial", "pipeline", "annotated")
_NEEDS = {
    "data": "an input with a batch of more than one",
    "tensor": "weights with two or more dimensions",
    "spatial": "an input of images, with at least three dimensions",
    "pipeline": "at least two operators",
    "annotated": "annotations",
}
#: The batch that is assumed where it is open, for each rank.
_SAMPLES_PER_RANK = 4


def make_plan(
    sdfg: dace.SDFG,
    hardware: Hardware,
    strategy: str = "auto",
    memory_limit: int | None = None,
    annotations: Annotations | None = None,
    insists: bool = True,
) -> Plan:
    """A plan for :class:`Shard`. ``memory_limit`` is the bytes of weights and tensors that each rank may hold.

    Raises InputError if nothing fits, or if it ``insists`` on a strategy that does not apply to the graph.
    """
    if strategy not in STRATEGIES:
        raise InputError(f"There is no strategy {strategy!r}. Use one of {', '.join(STRATEGIES)}, or a Plan.")
    planner = _Planner(Network(sdfg), hardware, memory_limit, annotations)
    plans = planner.candidates(strategy)
    if not plans and not insists:
        warnings.warn(
            f"parallel={strategy!r} does not apply to the build for these inputs, which takes 'auto'.", stacklevel=2
        )
        plans = planner.candidates("auto")
    if not plans and not planner.network.ops:
        raise InputError("The graph has no operator to shard. If you expand its nodes, split it first.")
    if not plans:
        raise InputError(f"parallel={strategy!r} needs {_NEEDS[strategy]}, which this model lacks. Try 'auto'.")
    if fitting := [plan for plan in plans if memory_limit is None or _peak(plan) <= memory_limit]:
        return min(fitting, key=lambda plan: plan.predicted_seconds)
    best = min(plans, key=_peak)
    otherwise = planner.what_would_fit(strategy)
    raise InputError(
        f"No plan fits into a memory_limit of {memory_limit} bytes. The smallest, {best.strategy}, needs "
        f"{_peak(best)} on one of its {len(best.ranks)} ranks. Raise the limit to that{otherwise}."
    )


def _peak(plan: Plan) -> int:
    return max(load.peak_memory for load in plan.ranks)


class _Planner:
    def __init__(
        self, network: Network, hardware: Hardware, limit: int | None, annotations: Annotations | None
    ) -> None:
        self.network, self.hardware, self.limit, self.annotations = network, hardware, limit, annotations
        self.whole: Splits = [None] * len(network.ops)
        self.batch = self._find_batch()
        for name, dim in self.batch.items():
            if getattr(extent := network.sdfg.arrays[name].shape[dim], "is_Symbol", False):
                network.assumed = {extent.name: _SAMPLES_PER_RANK * len(hardware.processors)}
        network.value.cache_clear()
        self._by_batch = functools.cache(functools.partial(strategies.by_batch, network, 2, self.batch))

    def _find_batch(self) -> dict[str, int]:
        """The first or second dimension of the inputs. The one that leaves the least work whole wins."""
        network, found = self.network, []
        shapes = {name: tuple(map(sizes.plain, network.sdfg.arrays[name].shape[:2])) for name in network.inputs}
        extents = [shape[dim] for dim in (0, 1) for shape in shapes.values() if len(shape) > dim and shape[0] != 1]
        extents = [n for n in extents if "batch" in str(n).lower()] or extents
        for extent in dict.fromkeys(n for n in extents if n != 1):
            batch = {name: shape.index(extent) for name, shape in shapes.items() if extent in shape}
            splits = strategies.by_batch(network, 2, batch, may_reduce=False)
            if strategies.are_independent(network, splits):
                return batch
            found.append((sum(network.flops(s) for s, at in zip(network.ops, splits, strict=True) if not at), batch))
        return min(found, key=lambda pair: pair[0])[1] if found else {}

    def candidates(self, strategy: str) -> list[Plan]:
        ranks = len(self.hardware.processors)
        if ranks == 1:
            return [self._plan("whole", (1, 1), [Placement()] * len(self.whole))]
        if strategy != "auto":
            return list(self._plans(strategy, *((ranks, 1) if strategy == "data" else (1, ranks))))
        plans = list(self._plans("data", ranks, 1))
        for rows in (rows for rows in range(ranks - 1, 0, -1) if ranks % rows == 0):
            plans += (
                plan for name in ("tensor", "spatial", "pipeline") for plan in self._plans(name, rows, ranks // rows)
            )
        return plans or [self._plan("whole", (1, ranks), [Placement()] * len(self.whole))]

    def _plans(self, strategy: str, rows: int, columns: int) -> Iterator[Plan]:
        network, name = self.network, f"data and {strategy}" if rows > 1 and columns > 1 else strategy
        by_row = self._by_batch(may_reduce=columns == 1) if self.batch and rows > 1 else self.whole
        by_column, placed = self.whole, list[int | None](None for _ in self.whole)
        if strategy == "tensor":
            by_column = strategies.by_weights(network, columns)
        elif strategy == "spatial":
            by_column = strategies.by_rows(network, columns)
        elif strategy == "annotated" and self.annotations:
            by_column, placed = self.annotations.place(network, columns)
        elif strategy == "pipeline" and len(network.ops) > 1:
            yield from self._pipelines(name, rows, columns, by_row)
            return
        if (rows > 1 and not any(by_row)) or (columns > 1 and not any(by_column) and placed == self.whole):
            return
        placements = [
            Placement(row, None if row and split and row.axis == split.axis else split, column)
            for row, split, column in zip(by_row, by_column, placed, strict=True)
        ]
        yield self._plan(name, (rows, columns), placements)

    def _pipelines(self, name: str, rows: int, columns: int, by_row: Splits) -> Iterator[Plan]:
        network, micro = self.network, 1
        if self.batch and strategies.can_micro_batch(network, self._by_batch(may_reduce=False)):
            by_row = self._by_batch(may_reduce=False)
            count = next(network.value(split.count) for split in by_row if split)
            micro = max(1, min(2 * columns, count // rows))
        if rows > 1 and not any(by_row):
            return
        by_row = self.whole if rows == micro == 1 else by_row
        times = Estimate(network, self.hardware, (rows, columns), list(map(Placement, by_row)), micro).times
        by_stage = [[time[(rows - 1) * columns + column] for time in times] for column in range(columns)]
        for placements in pipelines(network, by_row, by_stage, self.limit):
            if any(placement.stages for placement in placements):
                yield self._plan(name, (rows, columns), placements, micro)

    def _plan(self, name: str, mesh: tuple[int, int], placements: Sequence[Placement], micro: int = 1) -> Plan:
        network = self.network
        estimate = Estimate(network, self.hardware, mesh, placements, micro)
        operators = tuple((s.node.origin or s.result, at) for s, at in zip(network.ops, placements, strict=True))
        open_sizes = sizes.names(*(n for array in network.inputs for n in network.sdfg.arrays[array].shape))
        assumed = {name: network.value(sizes.symbol(name)) for name in sorted(open_sizes)}
        figures = (estimate.loads, estimate.seconds, self.hardware.name, assumed)
        return Plan(name, mesh, micro, operators, network.fingerprint, *figures, network.unplaced)

    def what_would_fit(self, strategy: str) -> str:
        """Continues a sentence with another remedy, if one is found."""
        original = self.hardware
        for factor in (1, 2, 4, 8, 16)[strategy == "auto" :]:
            self.hardware = dataclasses.replace(original, processors=original.processors * factor)
            for plan in self.candidates("auto"):
                if self.limit is not None and _peak(plan) <= self.limit:
                    return f", or use parallel='auto' on {len(plan.ranks)} devices"
        return ", or give smaller `shapes`"
