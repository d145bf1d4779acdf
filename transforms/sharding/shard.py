"""The pass that applies a plan."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import dace

from libnodes.errors import InputError
from libnodes.formulas import sizes
from transforms import flow
from transforms.base import Pass
from transforms.multidevice import parts
from transforms.sharding import strategies
from transforms.sharding.carrying_over import carried_over, fits
from transforms.sharding.mesh import MICRO_BATCH, Mesh
from transforms.sharding.network import Network
from transforms.sharding.plan import Plan
from transforms.sharding.writer import Writer

#: Gives the plan for a graph, or None if it is to stay as it is.
Planner = Callable[[dace.SDFG], Plan | None]
_CARRIED_OVER = (
    "The plan is from another version of Shoal, which made a different graph. Its placements were carried over where "
    "they fit. Make it again for the best speed."
)


class Shard(Pass):
    """Rewrites the graph that ``plan`` was made for. Run :class:`LowerMultidevice` after it.

    A result that each rank can use where it made it becomes an array of that rank's own. Any other goes through the
    whole array, of which :class:`LowerMultidevice` moves only what a rank lacks: a halo, a gather or an all-to-all.
    """

    forbids, ensures = ("lowered",), ("sharded",)

    def __init__(self, plan: Plan | Planner) -> None:
        self.planner: Planner = plan if callable(plan) else lambda sdfg: plan
        #: The plan that it last followed.
        self.plan: Plan | None = None

    def transform(self, sdfg: dace.SDFG) -> int:
        plan = self.plan = self.planner(sdfg)
        if plan is None:
            return 0
        network = Network(sdfg)
        if plan.graph != network.fingerprint and plan._is_foreign and (fitted := carried_over(plan, network)):
            warnings.warn(_CARRIED_OVER, stacklevel=2)
            plan = self.plan = fitted
        _check(plan, network)
        mesh = Mesh(*plan.mesh, plan.micro_batches)
        placements = {op.node: at for op, (_, at) in zip(network.ops, plan.operators, strict=True)}
        for op in network.ops:
            at = placements[op.node]
            for side, split in (("rows", at.rows), ("columns", at.columns)):
                if split and (axis := op.axis(split.axis)).reduces:
                    cores, epilogue = parts.peel_epilogue(op.state, op.node, axis)
                    whole: dict[str, Any] = {side: None}
                    placements |= dict.fromkeys(cores, at) | {epilogue: dataclasses.replace(at, **whole)}

        if mesh.micro_batches > 1:
            _loop_over_micro_batches(
                network.states[0], mesh, next(at.rows for at in placements.values() if at.rows).count
            )
        return Writer(Network(sdfg), mesh, placements).write()


def _check(plan: Plan, network: Network) -> None:
    if plan.graph != network.fingerprint or len(plan.operators) != len(network.ops):
        raise InputError(
            "The plan was made for another graph. Make it again for this model, with the same precision, shapes, "
            "passes and kind of device."
        )
    is_pipelined = plan.micro_batches > 1
    for op, (name, at) in zip(network.ops, plan.operators, strict=True):
        if not fits(at, op, network, plan.mesh[1]):
            raise InputError(f"The plan places {name!r} in a way that it cannot run. Make the plan again.")
    if is_pipelined and not strategies.can_micro_batch(network, [at.rows for _, at in plan.operators]):
        raise InputError("The plan has micro-batches, but the model mixes its batch. Make the plan again.")


def _loop_over_micro_batches(state: dace.SDFGState, mesh: Mesh, batch: sizes.Size) -> None:
    state.sdfg.add_symbol(MICRO_BATCH.name, dace.int64)
    # It runs at least once, for any result that does not depend on the batch.
    count = sizes.maximum(sizes.ceil_div(batch, sizes.maximum(mesh.micro_batch_size(batch), 1)), 1)
    flow.loop_around(state, "micro_batches", MICRO_BATCH.name, 0, count - 1)
