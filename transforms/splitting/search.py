"""Chooses a dimension for each array, so that the whole program costs little."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import networkx as nx

from transforms.splitting.costs import WHOLE, Job, Option

#: So many of the largest steps each start a search with each of their options.
_STARTS = 3


@dataclass(frozen=True, eq=False)
class Step:
    """The ways to do one part of a program."""

    ways: Sequence[Sequence[Job]]

    def best(self, dims: Mapping[str, int]) -> Sequence[Job]:
        return min(self.ways, key=lambda jobs: _cost(jobs, dims))

    def cost(self, dims: Mapping[str, int]) -> float:
        return min(_cost(jobs, dims) for jobs in self.ways)

    @property
    def options(self) -> list[Option]:
        return [option for jobs in self.ways for job in jobs for option in job.options]

    @property
    def work(self) -> float:
        return self.ways[0][0].work


def _cost(jobs: Sequence[Job], dims: Mapping[str, int]) -> float:
    return sum(min(option.cost(dims) for option in job.options) for job in jobs)


def choose_dimensions(steps: Sequence[Step], fixed: Mapping[str, int]) -> dict[str, int]:
    """The dimension of each array that ``steps`` touch, or WHOLE. Those in ``fixed`` keep theirs."""
    graph: nx.Graph = nx.Graph()
    counts: dict[str, int] = {}
    for step in steps:
        for name, moves in (pair for option in step.options for pair in option.moves.items()):
            if name not in fixed:
                graph.add_edge(step, name)
                counts[name] = len(moves) - 1
    groups = defaultdict[int, list[Step]](list)
    numbers = {node: n for n, group in enumerate(nx.connected_components(graph)) for node in group}
    for step in sorted(filter(numbers.__contains__, steps), key=lambda step: -step.work):
        groups[numbers[step]].append(step)
    chosen = dict(fixed)
    for group in groups.values():
        names = sorted({name for step in group for name in graph[step]})
        starts = [_spread(option, group, graph, fixed) for step in group[:_STARTS] for option in step.options]
        starts = [dict.fromkeys(names, WHOLE) | start for start in ({**fixed}, *starts)]
        distinct = {tuple(start[name] for name in names): start for start in starts}.values()
        found = (_improved(start, {name: counts[name] for name in names}, graph) for start in distinct)
        chosen |= min(found, key=lambda dims: sum(step.cost(dims) for step in group))
    return chosen


def _spread(first: Option, group: Sequence[Step], graph: nx.Graph, fixed: Mapping[str, int]) -> dict[str, int]:
    """Gives the arrays of ``first`` what suits it, and goes on with the largest step that touches one of them."""
    dims, left, options = dict(fixed), list(group), [first]
    while True:
        for name, moves in (pair for option in options for pair in option.moves.items()):
            best = min(range(len(moves)), key=moves.__getitem__)
            if name not in dims and best < len(moves) - 1:  # an array that this needs whole is left to a later step
                dims[name] = best
        if not left:
            return dims
        left.remove(step := next((step for step in left if not dims.keys().isdisjoint(graph[step])), left[0]))
        options = [job.best(dims) for job in step.best(dims) if job.statement or job.options[1:]]


def _improved(dims: dict[str, int], counts: Mapping[str, int], graph: nx.Graph) -> dict[str, int]:
    """Changes one array at a time, for as long as that helps."""
    pending = list(counts)
    while pending:
        name, costs = pending.pop(0), {}
        for dim in dict.fromkeys((old := dims[name], *range(counts[name]), WHOLE)):
            dims[name] = dim
            costs[dim] = sum(step.cost(dims) for step in graph[name])
        dims[name] = min(costs, key=costs.__getitem__)
        if dims[name] != old:
            pending += sorted({other for step in graph[name] for other in graph[step]} - {name, *pending})
    return dims
