"""The tasklet of one loop nest, and the memlets that say which elements it touches.

Its code names no stride and no map parameter, so that DaCe may move its data and rename its axes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import dace
import sympy
from dace import Memlet, subsets, symbolic
from dace.sdfg import nodes

from libnodes import expression
from libnodes.codegen.emit import FAULT_CONNECTOR, Emitter
from libnodes.codegen.nests import Nest, certain_loads
from libnodes.environments import Maps
from libnodes.expression import Expr
from libnodes.formulas import dtypes, monotonic, sizes
from libnodes.formulas.sizes import Size
from libnodes.formulas.space import axes_in
from libnodes.operator import extents_of

STORE = "_store"
#: DaCe's own ``max`` and ``min`` drop NaN. Those of ``maps.h`` keep it.
_RESOLUTIONS = {"add": "a + b", "mul": "a * b", "max": "shoal_max(a, b)", "min": "shoal_min(a, b)"}


@dataclass(frozen=True)
class Access:
    """What a connector touches of ``operand``: the first and the last index in each dimension of its array."""

    operand: str
    ranges: tuple[tuple[Size, Size], ...]
    #: Whether the tasklet may leave some of that untouched. It then gets a pointer.
    dynamic: bool


def memlet_for(whole: Memlet, ranges: Sequence[tuple[Size, Size]], dynamic: bool) -> Memlet:
    """A memlet like ``whole``. DaCe finds a map's parameters in it only if they are its own untyped symbols."""
    untyped = {axis: symbolic.pystr_to_symbolic(axis) for bounds in ranges for end in bounds for axis in axes_in(end)}
    subset = subsets.Range([(*(sizes.substitute(end, untyped) for end in bounds), 1) for bounds in ranges])
    return Memlet(data=whole.data, subset=subset, dynamic=dynamic)


class NestTasklet:
    """``whole`` gives the memlet of all of an operand."""

    def __init__(self, sdfg: dace.SDFG, nest: Nest, whole: Callable[[str], Memlet]) -> None:
        self._sdfg, self._nest, self._whole = sdfg, nest, whole
        self._extents = {**nest.loops, **nest.inner}
        self.accesses: dict[str, Access] = {}
        self._is_contiguous = True
        self._access(STORE, nest.target, is_certain=True)
        body = self._on_connectors(nest.body)
        used = [axis for axis in self._extents if axis in expression.symbols(body)]
        # Vectorization takes any index for one that moves by one element. It leaves a map with a second tasklet alone.
        axes = used if used or self._is_contiguous else list(self._extents)[-1:]
        #: The connector on which the tasklet wants the value of each of these axes.
        self.positions = {axis: f"_position{n}" for n, axis in enumerate(axes)}
        self._body = expression.rewrite(body, {axis: sizes.symbol(name) for axis, name in self.positions.items()})
        self.can_fail = any(part.op == "check" for part in expression.walk(self._body))
        self.resolution = nest.fold and f"lambda a, b: {_RESOLUTIONS[nest.fold]}"

    def _on_connectors(self, root: Expr) -> Expr:
        """``root`` with a connector for each load, which keeps only the indices that its memlet cannot hold."""
        certain, done = certain_loads(root), dict[Expr, Expr]()
        for number, part in enumerate(expression.walk(root)):
            args = tuple(done[arg] for arg in part.args)
            if part.op == "load":
                connector = f"_load{number}"
                searched = self._access(connector, part, part in certain)
                done[part] = expression.load(connector, (args[dim] for dim in searched), part.dtype)
            else:
                done[part] = Expr(part.op, args, part.dtype, part.value)
        return done[root]

    def _access(self, connector: str, element: Expr, is_certain: bool) -> list[int]:
        """Notes what ``element`` touches. Gives the dimensions in which that may be any index.

        Those are the ones whose index depends on data, lies outside the array where a branch skips the load, or falls
        or wraps around, which DaCe propagates wrongly.
        """
        memlet, ranges, searched = self._whole(element.value), [], []
        bounds = [tuple(map(sizes.plain, dim)) for dim in memlet.subset.ranges]
        for dim, extent in enumerate(extents_of(memlet.subset)):
            (first, last, step), i = bounds[dim], element.args[dim]
            if (
                i.op == "index"
                and monotonic.never_falls(first + i.value * step, self._extents)
                and (is_certain or monotonic.stays_below(i.value, self._extents, extent))
            ):
                ranges.append((first + i.value * step,) * 2)
            else:
                ranges.append((first, last))
                searched += [dim] * (extent != 1)
        self.accesses[connector] = Access(element.value, tuple(ranges), bool(searched))
        for n, dim in enumerate(searched):  # the distance between the two pointers is the stride
            moved = (*ranges[:dim], (bounds[dim][0] + bounds[dim][2], bounds[dim][1]), *ranges[dim + 1 :])
            self.accesses[f"{connector}_next{n}"] = Access(element.value, moved, True)
        self._is_contiguous &= _is_contiguous([at for at, _ in ranges], list(self._sdfg.arrays[memlet.data].strides))
        return searched

    def node(self, label: str) -> nodes.Tasklet:
        types = {}
        for connector, access in self.accesses.items():
            dtype = self._sdfg.arrays[self._whole(access.operand).data].dtype
            types[connector] = dace.pointer(dtype) if access.dynamic else dtype
        emitter = _Emitter({connector for connector, access in self.accesses.items() if access.dynamic})
        stored, place = dtypes.to_cpp(dtypes.from_dace(types[STORE])), emitter.element(STORE, [])
        value = f"shoal::op::cast<{stored}>({emitter.emit(self._body)})"
        if self._nest.fold:
            value = f"shoal::is_taken({STORE}, _lane) ? shoal::op::{self._nest.fold}({place}, {value}) : {value}"
        count = f"shoal::lane_count<{', '.join(f'decltype({connector})' for connector in types)}>"
        code = [f"for (int _lane = 0; _lane < {count}; ++_lane) {{", *emitter.lines, f"{place} = {value};", "}"]
        outputs = {STORE: types.pop(STORE)} | ({FAULT_CONNECTOR: dace.pointer(dace.int32)} if self.can_fail else {})
        inputs = types | dict.fromkeys(self.positions.values(), dace.int64)
        tasklet = nodes.Tasklet(label, inputs, outputs, "\n".join(code), dace.Language.CPP, side_effects=False)
        tasklet.environments = {Maps.full_class_path()}
        return tasklet


def _is_contiguous(at: Sequence[Size], strides: list[Size]) -> bool:
    """Whether Vectorization is right about the element ``at``. It widens the first dimension whose stride is one."""
    return 1 in strides and all(
        not axes_in(sympy.expand(position - sum(symbol for symbol in position.free_symbols if axes_in(symbol))))
        and (stride != 1 or dim == strides.index(1))
        for dim, (position, stride) in enumerate(zip(at, strides, strict=True))
        if axes_in(position)
    )


class _Emitter(Emitter):
    """Writes one lane, of which there are several once Vectorization has widened the connectors."""

    def __init__(self, pointers: set[str]) -> None:
        super().__init__({})
        self._pointers = pointers

    def element(self, connector: str, indices: Sequence[str]) -> str:
        if connector not in self._pointers:
            return f"shoal::lane({connector}, _lane)"
        offset = " + ".join(f"{i} * ({connector}_next{n} - {connector})" for n, i in enumerate(indices))
        return f"{connector}[{offset or 0}]"
