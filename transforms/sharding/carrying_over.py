"""Fits a plan from another version of Shoal to the graph that this version makes of the same model."""

import dataclasses
from collections import defaultdict

from transforms.sharding import strategies
from transforms.sharding.network import Network, Operation
from transforms.sharding.plan import Placement, Plan, Split


def fits(at: Placement, op: Operation, network: Network, columns: int) -> bool:
    """Whether ``op`` can run as ``at`` says, in a mesh with that many ``columns``."""
    axes, splits = {str(axis.symbol): axis for axis in op.axes}, [split for split in (at.rows, at.columns) if split]
    if any(split.axis not in axes or network.cuts(op, axes[split.axis], split.count) is None for split in splits):
        return False
    if at.column is not None:
        is_inside = 0 <= at.column < at.column + at.width <= columns and (at.width > 1) == bool(at.columns)
        if not is_inside or (at.columns and axes[at.columns.axis].reduces):  # an allreduce would need all columns
            return False
    are_apart = len({split.axis for split in splits}) == len(splits)
    return are_apart and not (at.rows and axes[at.rows.axis].reduces and columns > 1)


def carried_over(plan: Plan, network: Network) -> Plan | None:
    """Each operator takes a placement of its name, or else that of the one before it, as far as that fits.

    None if the plan names no operator of the graph. Its estimates are dropped.
    """
    earlier = defaultdict(list)
    for name, at in plan.operators:
        earlier[name].append(at)
    names = [op.node.origin or op.result for op in network.ops]
    if earlier.keys().isdisjoint(names):
        return None
    operators, wanted = [], plan.operators[0][1]
    for name, op in zip(names, network.ops, strict=True):
        wanted = earlier[name].pop(0) if earlier[name] else wanted
        staged = Placement(column=wanted.column)
        along = (Split(str(axis.symbol), wanted.rows.count) for axis in op.axes if wanted.rows and not axis.reduces)
        choices = [wanted, *(dataclasses.replace(staged, rows=split) for split in along), staged, Placement()]
        operators.append((name, next(at for at in choices if fits(at, op, network, plan.mesh[1]))))
    can_flow = plan.micro_batches > 1 and strategies.can_micro_batch(network, [at.rows for _, at in operators])
    return Plan(plan.strategy, plan.mesh, plan.micro_batches if can_flow else 1, tuple(operators), network.fingerprint)
