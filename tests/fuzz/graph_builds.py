"""The ways to build a model of drawn graphs: under each strategy, under a drawn plan, and split node by node."""

import dataclasses
import random
import re

import shoal
import transforms
from libnodes import Operator
from libnodes.formulas import sizes
from sdfg_frontend import import_onnx
from transforms import GPUMultiTransformMap
from transforms.base import Pass
from transforms.sharding.network import Network, block_size
from transforms.sharding.plan import Placement, Split

_SPLIT_BY_HAND = ["split as imported", "split after the passes"]
#: For one rank, and for several.
WAYS = (
    ["optimized", "optimized", "optimized", "unoptimized", *_SPLIT_BY_HAND],
    ["auto", "data", "tensor", "spatial", "pipeline", "annotated", "drawn plan", *_SPLIT_BY_HAND * 2],
)
#: These cannot import the model again, as a call needs in which open sizes of 0 and 1 are broadcast.
SETTLED = ("split as imported", "drawn plan")


def compiled(model, way, devices, chooser):
    """``chooser(name)`` gives the random numbers for the node of that name."""
    if way == "optimized":
        return shoal.compile(model, devices=devices)
    if way == "unoptimized":
        return shoal.compile(model, devices=devices, passes=lambda p: [s for s in p if type(s) is transforms.Offload])
    if way == "split as imported":
        split_by_hand((imported := import_onnx(model)).sdfg, len(devices), chooser)
        return shoal.compile(imported, devices=devices)
    if way == "split after the passes":
        passes = before_lowering(lambda sdfg: split_by_hand(sdfg, len(devices), chooser))
        return shoal.compile(model, devices=devices, passes=passes)
    if way == "drawn plan":
        ranks = len(devices)
        rows = chooser("mesh").choice([n for n in range(1, ranks + 1) if ranks % n == 0])
        return shoal.compile(
            model, devices=devices, parallel=drawn_plan(model, devices, (rows, ranks // rows), chooser)
        )
    if way == "annotated":
        return _annotated(model, devices, chooser)
    try:
        return shoal.compile(model, devices=devices, parallel=way)
    except shoal.Error as error:  # as after shrinking
        if "which this model lacks" not in str(error):
            raise
        return shoal.compile(model, devices=devices)


def before_lowering(function):
    """A value for ``passes`` that calls ``function`` on the optimized graph."""

    class Call(Pass):
        def transform(self, sdfg):
            function(sdfg)

    def passes(default):
        at = next(n for n, step in enumerate(default) if isinstance(step, transforms.LowerMultidevice))
        return [*default[:at], Call(), *default[at:]]

    return passes


def split_by_hand(sdfg, ranks, chooser):
    """Applies GPUMultiTransformMap to most operators, with options of their own."""
    for node, state in [pair for pair in sdfg.all_nodes_recursive() if isinstance(pair[0], Operator)]:
        draw, match = chooser(node.origin), GPUMultiTransformMap()
        match.setup_match(
            sdfg, state.parent_graph.cfg_id, state.block_id, {type(match).operator: state.node_id(node)}, 1
        )
        axes = len(node.space(state).axes)
        match.dim_idx = draw.choice([None, draw.randrange(-axes, axes), draw.randrange(axes)])
        match.number_of_gpus = draw.choice([None, None, None, ranks, draw.randint(1, ranks)])
        match.skip_scalar, match.use_p2p = draw.random() < 0.7, draw.random() < 0.1
        if draw.random() < 0.2:
            match.new_dim_prefix, match.new_transient_prefix = "rank", "local"
        if draw.random() < 0.85 and match.can_be_applied(state, 1, sdfg):
            match.apply(state, sdfg)


def _annotated(model, devices, chooser):
    wishes, arrays = {}, import_onnx(model).arrays
    for node in (node for node in model.graph.node if node.name in arrays):
        draw = chooser(node.name)
        if node.op_type in ("MatMul", "Gemm", "Conv") and draw.random() < 0.4:
            wishes[node.name] = {"axis": draw.choice([0, -1])}
        elif draw.random() < 0.6:
            wishes[node.name] = {"rank": draw.randrange(len(devices))}
    while True:
        try:
            return shoal.compile(model, devices=devices, parallel="annotated", annotations=wishes)
        except shoal.Error as error:
            if "which this model lacks" in str(error):
                return shoal.compile(model, devices=devices)
            unsplittable = [name for name in wishes if repr(name) in str(error) and "Choose another" in str(error)]
            if not unsplittable:
                raise
            del wishes[unsplittable[0]]


def drawn_plan(model, devices, mesh, chooser):
    """A valid plan for ``mesh``, however foolish."""
    networks = []
    plan = shoal.plan(model, devices=devices, passes=before_lowering(lambda sdfg: networks.append(Network(sdfg))))
    (network,) = networks

    def split(draw, op, side, but=None):
        choices = [
            Split(str(axis.symbol), count)
            for axis in op.axes
            for count in (axis.extent, axis.extent, *_divisors(axis.extent))
            if network.cuts(op, axis, count) is not None and (side or not axis.reduces or mesh[1] == 1)
        ]
        return draw.choice([None, *(c for c in choices if not but or c.axis != but.axis)]) if mesh[side] > 1 else None

    def place(op):
        rows = split(draw := chooser(op.node.origin), op, 0)
        if mesh[1] > 1 and draw.random() < 0.25:
            return Placement(rows, None, draw.randrange(mesh[1]))
        columns = split(draw, op, 1, rows)
        if columns and not op.axis(columns.axis).reduces and draw.random() < 0.4:
            return Placement(rows, columns, draw.randrange(mesh[1] - 1), width=2)
        return Placement(rows, columns)

    operators = tuple((name, place(op)) for (name, _), op in zip(plan.operators, network.ops, strict=True))
    return dataclasses.replace(plan, mesh=mesh, micro_batches=1, operators=operators)


def _divisors(extent):
    counts = (*map(sizes.symbol, sorted(sizes.names(extent))), 2, 3)
    return [count for count in counts if block_size(extent, count) is not None]


def choosers(graphs):
    """Gives a node of the joined ``graphs`` the same random numbers whichever others are there."""

    def chooser(name):
        found = re.fullmatch(r"g(\d+)_(.*)", name)  # the nodes of a loop's body have their graph's seed in their name
        return random.Random(f"{graphs[int(found[1])].seed} {found[2]}" if found else f"{graphs[0].seed // 100} {name}")

    return chooser
