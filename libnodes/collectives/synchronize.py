"""The nodes that keep an array coherent while each rank holds only a shard of it."""

from collections.abc import Sequence
from typing import Any

import dace
from dace import properties
from dace.codegen.targets.cpp import sym2cpp
from dace.sdfg import nodes

from libnodes.collectives.node import Communication, expansions, in_stream
from libnodes.formulas import sizes
from libnodes.formulas.sizes import Size

#: Stands for any rank in the boxes of a :class:`Synchronize`.
PEER = sizes.symbol("_peer")

#: A box: its first and last index in each dimension, and numbers that must all be positive for it to count.
Box = tuple[Sequence[Size], Sequence[Size], Sequence[Size]]


def _list_cpp(values: Sequence[Size]) -> str:
    return "{" + ", ".join(str(v) if sizes.is_static(v) else f"int64_t({sym2cpp(v)})" for v in values) + "}"


@dace.library.node
class Synchronize(Communication):
    """Tells the ranks which boxes of an array each of them is about to read, or has written.

    All ranks track who holds current values, so only what a rank lacks is sent. The actions are:

    - ``fetch``: each rank gets current values in its boxes.
    - ``start``: as ``fetch``, but the values come by the next ``wait``. The messages of several leave together.
    - ``launch``: lets those messages leave. If one is for this rank's boxes, it waits for them.
    - ``wait``: waits for all that were started, of any array.
    - ``prepare``: as ``fetch``, before writes that may leave elements untouched.
    - ``publish``: each rank has written its boxes. Writes that were prepared may overlap, and are merged.
    - ``replicate``: all ranks have written the same values to the same boxes.
    - ``store``: what has changed goes to the caller's array.

    The shard is on ``_out``, and after a write also on ``_in``. Boxes are in the indices of the whole array.
    """

    implementations = expansions("Synchronize")

    action = properties.Property(
        dtype=str,
        default="fetch",
        choices=["fetch", "start", "launch", "wait", "prepare", "publish", "replicate", "store"],
    )
    array = properties.Property(dtype=str, default="", desc="The name of the whole array, for messages")
    array_id = properties.Property(dtype=int, default=0, desc="The number by which the launcher knows the array")
    global_shape = properties.ShapeProperty(default=())
    global_strides = properties.ShapeProperty(default=(), desc="The strides of the caller's array")
    origin = properties.ShapeProperty(default=(), desc="Where this rank's shard starts in the whole array")
    bounds = properties.ShapeProperty(default=(), desc="For each box in turn: first indices, last indices, conditions")
    condition_counts = properties.ListProperty(element_type=int, default=[], desc="How many conditions each box has")

    def __init__(self, action: str, array: str, array_id: int, whole: dace.data.Data, boxes: Sequence[Box]) -> None:
        inputs = {} if action in ("fetch", "prepare") else {"_in": None}
        super().__init__(f"{action}_{array}", inputs=inputs, outputs={"_out": None})
        self.action, self.array, self.array_id = action, array, array_id
        self.global_shape, self.global_strides = tuple(whole.shape), tuple(whole.strides)
        self.origin = (0,) * len(whole.shape)
        self.bounds = tuple(value for box in boxes for part in box for value in part)
        self.condition_counts = [len(conditions) for _, _, conditions in boxes]

    @property
    def boxes(self) -> list[Box]:
        values, dims = iter(self.bounds), len(self.global_shape)

        def take(count: int) -> list[Size]:
            return [next(values) for _ in range(count)]

        return [(take(dims), take(dims), take(count)) for count in self.condition_counts]

    @property
    def free_symbols(self) -> set[str]:
        return super().free_symbols - {PEER.name}

    def lower(self, state: dace.SDFGState, environment: Any) -> nodes.Tasklet:
        desc = state.sdfg.arrays[next(state.out_edges_by_connector(self, "_out")).data.data]
        flags = (desc.storage == dace.StorageType.GPU_Global, desc.lifetime == dace.AllocationLifetime.Persistent)
        layout = map(_list_cpp, (self.origin, desc.strides, self.global_shape, self.global_strides))
        shard = [self.array_id, f'"{self.array}"', "_out", desc.dtype.bytes, *(str(f).lower() for f in flags), *layout]
        lines = [
            f"shoal::ranks::synchronize(shoal::ranks::Action::{self.action}, {{{', '.join(map(str, shard))}}},",
            f"    [&](int64_t {PEER}, shoal::ranks::Boxes& _boxes) {{",
        ]
        for first, last, conditions in self.boxes:
            holds = " && ".join(f"({sym2cpp(condition)}) > 0" for condition in conditions) or "true"
            lines.append(f"if ({holds}) _boxes.add({_list_cpp(first)}, {_list_cpp(last)});")
        pointer = dace.pointer(desc.dtype)
        code = in_stream("\n".join([*lines, "});"]), desc)
        inputs = dict.fromkeys(self.in_connectors, pointer)
        return nodes.Tasklet(self.label, inputs, {"_out": pointer}, code, dace.Language.CPP, side_effects=True)


@dace.library.node
class Barrier(Communication):
    """Waits until every rank, and its device, has finished all earlier work."""

    implementations = expansions("Barrier")

    def __init__(self) -> None:
        super().__init__("barrier")

    def lower(self, state: dace.SDFGState, environment: Any) -> nodes.Tasklet:
        return nodes.Tasklet(self.label, code="shoal::ranks::barrier();", language=dace.Language.CPP, side_effects=True)
