"""Shares a batch out among the ranks, before the backward pass is added.

The gradient of a rank's program is its term of the whole gradient. So no node of the backward pass needs a rule for
splitting, and the terms that a loop or a shared weight adds up travel once, at the end.
"""

import copy
from collections.abc import Sequence

import dace

from libnodes.collectives import RANKS
from libnodes.errors import InputError, NodeRefusedError
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size
from transforms.multidevice import parts
from transforms.multidevice.schedule import RANK
from transforms.sharding import Plan, Shard, residents, strategies
from transforms.sharding.network import Network
from transforms.sharding.plan import Placement


def plan_batch(sdfg: dace.SDFG, batch: str, ranks: int) -> Plan:
    """Makes the arrays resident, and gives the plan by which each rank takes its share of the symbol ``batch``."""
    residents.declare(sdfg, batch)
    network, dims = Network(sdfg), residents.Residents(sdfg).dims
    splits = strategies.by_batch(network, ranks, dims, may_reduce=True, count=sizes.symbol(batch))
    # Of the allreduces, only a sum has a gradient.
    operators = tuple(
        (op.node.origin, Placement(split if split and op.axis(split.axis).reduces != "mul" else None))
        for op, split in zip(network.ops, splits, strict=True)
    )
    return Plan("data", (ranks, 1), 1, operators, network.fingerprint)


def choose_batch(sdfg: dace.SDFG, candidates: Sequence[str], ranks: int) -> str:
    """The first of the symbols ``candidates`` that the graph treats as a batch. Raises InputError if none is."""
    if len(candidates) == 1:  # Shard will say what is wrong with it
        return candidates[0]
    refusals: list[InputError] = []
    for batch in candidates:
        try:
            Shard(plan_batch(trial := copy.deepcopy(sdfg), batch, ranks)).apply_pass(trial, {})
            return batch
        except NodeRefusedError as error:
            refusals.append(error)
    remedy = "Export it with one named, open dimension for the batch, or train on one device."
    raise refusals[0] if refusals else InputError(f"The model has no batch that ranks can share. {remedy}")


def shares(batch: str) -> dict[str, Size]:
    """The symbols that say which samples a rank gets, in terms of its number."""
    start, stop = parts.share(sizes.symbol(batch), RANK, RANKS)
    return {residents.FIRST.name: start, residents.COUNT.name: stop - start}
