"""Chooses, for one dimension of the mesh, how each step is split. A split spreads from producers to their consumers."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from dace.sdfg import nodes

from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import RESULT, Axis
from transforms.sharding.network import Cut, Network, Step
from transforms.sharding.plan import Split

Splits = list[Split | None]
#: A step with this many FLOPs for each byte that it touches is worth splitting for its own sake.
_HEAVY = 4


@dataclass
class _Blocks:
    """The number of blocks, which a chain of steps shares. A reshape into heads lowers it for all of them."""

    count: Size


_Choice = tuple[Axis, _Blocks]


class _Propagation:
    """``held`` has the dimension and the blocks of each array that is split."""

    def __init__(self, network: Network, parts: int, may_reduce: bool) -> None:
        self.network, self.parts, self.may_reduce = network, parts, may_reduce
        self.held: dict[str, tuple[int, _Blocks]] = {}

    def run(self, choose: Callable[[Step], _Choice | None]) -> Splits:
        choices = []
        for step in self.network.steps:
            choices.append(choice := choose(step))
            self.held.pop(step.result, None)
            if choice and not choice[0].reduces:
                self.held[step.result] = (step.axes.index(choice[0]), choice[1])
        return [choice and Split(str(choice[0].symbol), choice[1].count) for choice in choices]

    def _split_inputs(self, step: Step) -> list[tuple[str, int, _Blocks]]:
        found = [(connector, *self.held[array]) for connector, array in step.inputs.items() if array in self.held]
        return sorted(found, key=lambda entry: -self.network.bytes_of(step.operands[entry[0]]))

    def _axes(self, step: Step, reducing: bool) -> Iterator[Axis]:
        return (axis for axis in step.axes if bool(axis.reduces) == reducing and (self.may_reduce or not reducing))

    def aligned(self, step: Step, reducing: bool = False) -> _Choice | None:
        """A split with which a rank needs no more of a split input than it has."""
        for connector, dim, blocks in self._split_inputs(step):
            for axis in self._axes(step, reducing):
                for count in self._counts(blocks.count, axis.extent):
                    if (self.network.cuts(step, axis, count) or {}).get(connector) == Cut(dim, aligned=True):
                        blocks.count = count
                        return axis, blocks
        return None

    def _counts(self, count: Size, extent: Size) -> list[Size]:
        if sizes.is_static(count, extent) and self.parts <= math.gcd(count, extent) < count:
            return [math.gcd(count, extent)]
        return [count]

    def nearby(self, step: Step, reducing: bool = False) -> _Choice | None:
        """A split with which a rank needs about what it has of a split input, and a halo."""
        for connector, dim, _ in self._split_inputs(step):
            for axis in self._axes(step, reducing):
                if (cut := (self.network.cuts(step, axis, axis.extent) or {}).get(connector)) and cut.dim == dim:
                    return axis, _Blocks(axis.extent)
        return None

    def first(self, step: Step, suits: Callable[[Axis, dict[str, Cut]], bool]) -> _Choice | None:
        """A new split, on the first parallel axis that ``suits``."""
        for axis in self._axes(step, reducing=False):
            if (cuts := self.network.cuts(step, axis, axis.extent)) is not None and suits(axis, cuts):
                return axis, _Blocks(axis.extent)
        return None


def by_batch(network: Network, parts: int, batch: Mapping[str, int], may_reduce: bool) -> Splits:
    """``batch`` has the dimension of each input that is the batch."""
    spread = _Propagation(network, parts, may_reduce)
    count = next(sizes.plain(network.sdfg.arrays[name].shape[dim]) for name, dim in batch.items())
    spread.parts = max(parts, count) if sizes.is_static(count) else parts  # a sample is never cut
    spread.held = {name: (dim, _Blocks(count)) for name, dim in batch.items()}

    def choose(step: Step) -> _Choice | None:
        if choice := spread.aligned(step) or spread.aligned(step, reducing=True):
            return choice
        if sizes.is_static(count) and all(step.operands[connector].constant for connector in step.inputs):
            return None
        outermost = str(step.axes[0].symbol)
        return spread.first(
            step,
            lambda a, _: sizes.same(a.extent, count) and (not sizes.is_static(count) or str(a.symbol) == outermost),
        )

    return _without_cheap_gathers(network, spread.run(choose))


def are_independent(network: Network, splits: Splits) -> bool:
    """Whether ``splits`` split something, and no rank needs another's results."""
    held: dict[str, tuple] = {}
    for step, split in zip(network.steps, splits, strict=True):
        cuts = (split and network.cuts(step, step.axis(split.axis), split.count)) or {}
        wanted = {connector: (cut.dim, split.count) for connector, cut in cuts.items() if split and cut.aligned}
        if any(array in held and held[array] != wanted.get(connector) for connector, array in step.inputs.items()):
            return False
        if split:
            if RESULT not in wanted:
                return False
            held[step.result] = wanted[RESULT]
    return len({count for _, count in held.values()}) == 1


def can_micro_batch(network: Network, splits: Splits) -> bool:
    """Whether the whole graph can run once for each part of the blocks in ``splits``."""
    work = [node for state in network.states for node in state.nodes() if not isinstance(node, nodes.AccessNode)]
    is_plain = len(network.states) == 1 and len(work) == len({step.result for step in network.steps})
    copies = (e for e in network.states[0].edges() if all(isinstance(n, nodes.AccessNode) for n in (e.src, e.dst)))
    return is_plain and not any(copies) and are_independent(network, splits)


def _without_cheap_gathers(network: Network, splits: Splits) -> Splits:
    """A cheap step on the inputs alone runs whole, if its result would otherwise have to be gathered."""
    chosen, cheap = dict(zip(network.steps, splits, strict=True)), preliminaries(network)
    for step in reversed(network.steps):
        if step in cheap and any(
            needs_all(network, r, chosen[r], step.result) for r in network.readers.get(step.result, ())
        ):
            chosen[step] = None
    return list(chosen.values())


def needs_all(network: Network, step: Step, split: Split | None, array: str) -> bool:
    """Whether each rank reads all of ``array`` in ``step``."""
    cuts = (split and network.cuts(step, step.axis(split.axis), split.count)) or {}
    return any(connector not in cuts for connector, name in step.inputs.items() if name == array)


def preliminaries(network: Network) -> set[Step]:
    """The steps that only prepare inputs, as those of an attention mask do: no sums, and no large weights."""
    found, known = set(), set(network.inputs)
    for step in network.steps:
        operands = [(array, step.operands[connector]) for connector, array in step.inputs.items()]
        is_light = all(network.bytes_of(o) < 1 << 14 if o.constant else array in known for array, o in operands)
        if is_light and not any(axis.reduces for axis in step.axes) and network.sdfg.arrays[step.result].transient:
            found.add(step)
            known.add(step.result)
    return found


def by_weights(network: Network, parts: int) -> Splits:
    """Splits each weight by its outputs, or by its inputs where those are split already and the result is no larger."""
    spread = _Propagation(network, parts, may_reduce=True)

    def choose(step: Step) -> _Choice | None:
        size = {connector: network.bytes_of(operand) for connector, operand in step.operands.items()}
        weights = [
            c for c in step.inputs if step.operands[c].constant and sum(n != 1 for n in step.operands[c].shape) > 1
        ]
        largest = max(weights or step.inputs, key=size.__getitem__, default=None)
        # One gather serves all readers of an array, but each would need an allreduce of its own.
        alone = [c for c, array in step.inputs.items() if array in spread.held and len(network.readers[array]) == 1]
        is_contracting = any(size[RESULT] <= size[connector] for connector in alone)
        if weights and is_contracting and (choice := spread.aligned(step, reducing=True)):
            return choice
        if (choice := spread.aligned(step)) and (not weights or largest in _cuts(network, step, choice)):
            return choice
        if not weights and network.flops(step) < _HEAVY * sum(size.values()):
            return None
        return spread.first(step, lambda axis, cuts: largest in cuts and sizes.is_static(axis.extent))

    return spread.run(choose)


def _cuts(network: Network, step: Step, choice: _Choice) -> dict[str, Cut]:
    return network.cuts(step, choice[0], choice[1].count) or {}


def by_rows(network: Network, parts: int) -> Splits:
    """Splits the first dimension after batch and channels, in each input that has one."""
    spread = _Propagation(network, parts, may_reduce=True)
    for name in network.inputs:
        if len(shape := network.sdfg.arrays[name].shape) > 2:
            spread.held[name] = (2, _Blocks(sizes.plain(shape[2])))
    return spread.run(lambda step: spread.nearby(step) or spread.nearby(step, reducing=True))


def by_annotation(network: Network, parts: int, axes: Mapping[Step, Axis], placed: Mapping[Step, int]) -> Splits:
    """Splits the steps in ``axes``, and those that follow from them."""
    spread = _Propagation(network, parts, may_reduce=True)

    def choose(step: Step) -> _Choice | None:
        if step in axes:
            return axes[step], _Blocks(axes[step].extent)
        return None if step in placed else spread.aligned(step) or spread.nearby(step)

    return spread.run(choose)
