"""What the user asks for by name: that an operator runs on a rank, or that a tensor is split."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import dace

from libnodes.errors import InputError
from libnodes.formulas.space import RESULT, Axis
from transforms.sharding import strategies
from transforms.sharding.network import Network, Operation

_LONGEST_FUSION = 8


@dataclass(frozen=True)
class _Wish:
    """``origins`` has operators, each with the axis to split if there is no ``rank``.

    Later ones stand in for the first, should it be fused into them.
    """

    name: str
    rank: int | None
    origins: tuple[tuple[str, str | None], ...]


class Annotations:
    """Reads ``wishes`` on the graph as it was imported, since passes rename its tensors and merge its operators.

    A key of ``wishes`` names an operator or one of ``arrays``. A value is ``{"rank": n}`` or ``{"axis": n}``.
    A wish for one of the ``optional`` names is left out, with a warning, if this graph cannot follow it.
    """

    def __init__(
        self,
        sdfg: dace.SDFG,
        arrays: Mapping[str, str],
        wishes: Mapping[str, Mapping[str, int]],
        optional: Collection[str] = (),
    ) -> None:
        network, self._optional, self._has_left_out = Network(sdfg), optional, False
        self._writers = {op.result: op for op in network.ops}
        self._wishes = [wish for name, asked in wishes.items() for wish in self._read(network, arrays, name, asked)]
        self._writers = {}

    def __bool__(self) -> bool:
        return bool(self._wishes) or self._has_left_out

    def _refuse(self, name: str, message: str) -> None:
        if name not in self._optional:
            raise InputError(message)
        self._has_left_out = True
        warnings.warn(f"The annotation of {name!r} does not apply to the build for these inputs.", stacklevel=2)

    def _read(
        self, network: Network, arrays: Mapping[str, str], name: str, asked: Mapping[str, int]
    ) -> Iterator[_Wish]:
        is_valid = isinstance(asked, Mapping) and list(asked) in (["rank"], ["axis"])
        if not is_valid or type(number := next(iter(asked.values()))) is not int:
            raise InputError(f'The annotation of {name!r} must be {{"rank": n}} or {{"axis": n}}, not {asked!r}.')
        array = arrays.get(name, "")
        ops = [op for op in network.ops if op.node.origin == name]
        if not ops and array not in network.sdfg.arrays:
            self._refuse(name, f"The model computes no node or tensor {name!r}. Use a name from the ONNX graph.")
            return
        if "rank" in asked:
            for op in ops or ([self._writers[array]] if array in self._writers else network.readers.get(array, [])):
                yield _Wish(name, number, tuple((found.node.origin, None) for found in self._upstream(op)))
            return
        array = array if array in network.sdfg.arrays else ops[-1].result
        if not -(rank := len(network.sdfg.arrays[array].shape)) <= number < rank:
            raise InputError(f"{name!r} has {rank} dimensions, so it cannot be split on axis {number}.")
        origins = list(self._splitters(network, array, number % rank))
        if not origins:
            self._refuse(name, f"No operator that uses {name!r} can be split on its axis {number}. Choose another.")
        yield from (_Wish(name, None, chain) for chain in origins)

    def _upstream(self, op: Operation | None) -> Iterator[Operation]:
        for _ in range(_LONGEST_FUSION):
            if op is None:
                return
            yield op
            same_shape = (a for c, a in op.inputs.items() if op.operands[c].shape == op.operands[RESULT].shape)
            is_elementwise = not any(axis.reduces for axis in op.axes)
            op = next((self._writers[a] for a in same_shape if a in self._writers and is_elementwise), None)

    def _splitters(self, network: Network, array: str, dim: int) -> Iterator[tuple[tuple[str, str], ...]]:
        """A computed tensor is split by its writer. An input or a weight is split by each of its readers."""
        writer = self._writers.get(array)
        if writer and not writer.operands[RESULT].constant:
            yield tuple((op.node.origin, str(writer.axes[dim].symbol)) for op in self._upstream(writer))
            return
        for reader in network.readers.get(array, ()):
            connector = next(c for c, name in reader.inputs.items() if name == array)
            for axis in reader.axes:
                if (cut := (network.cuts(reader, axis, axis.extent) or {}).get(connector)) and cut.dim == dim:
                    if reader.operands[RESULT].constant and not axis.reduces:  # as the transpose of a weight is
                        yield from self._splitters(network, reader.result, reader.axes.index(axis))
                    else:
                        yield ((reader.node.origin, str(axis.symbol)),)
                    break

    def place(self, network: Network, ranks: int) -> tuple[strategies.Splits, list[int | None]]:
        """The split and the rank of each operator, after the passes. Those without a wish follow their inputs."""
        by_origin: dict[str, list[Operation]] = {}
        for op in network.ops:
            by_origin.setdefault(op.node.origin, []).append(op)
        placed: dict[Operation, int] = {}
        axes: dict[Operation, Axis] = {}
        # A wish for an operator itself wins over one for an operator that was fused into it.
        for wish in sorted(self._wishes, key=lambda wish: wish.origins[0][0] in by_origin):
            if wish.rank is not None and not 0 <= wish.rank < ranks:
                raise InputError(f"{wish.name!r} is placed on rank {wish.rank}, but the ranks are 0 to {ranks - 1}.")
            origin, name = next((pair for pair in wish.origins if pair[0] in by_origin), (None, None))
            ops = by_origin[origin] if origin is not None else []
            if wish.rank is not None:
                placed |= dict.fromkeys(ops, wish.rank)
                continue
            main = max(ops, key=network.flops, default=None)
            axis = next((axis for axis in (main.axes if main else ()) if str(axis.symbol) == name), None)
            if main is None or axis is None or network.cuts(main, axis, axis.extent) is None:
                message = f"The operator behind {wish.name!r} cannot be split on that axis. Choose another."
                self._refuse(wish.name, message)
                continue
            axes[main] = axis
        splits = strategies.by_annotation(network, ranks, axes, placed)
        return splits, _inherited(network, splits, {op: rank for op, rank in placed.items() if op not in axes})


def _inherited(network: Network, splits: strategies.Splits, placed: dict[Operation, int]) -> list[int | None]:
    free = [op for op, split in zip(network.ops, splits, strict=True) if not split and op not in placed]
    writers = {op.result: op for op in network.ops}
    for op in free:
        if sources := [writers[array] for array in op.inputs.values() if writers.get(array) in placed]:
            placed[op] = placed[max(sources, key=network.ops.index)]
    for op in reversed(free):
        wanted = {placed.get(reader) for reader in network.readers.get(op.result, ())}
        if op not in placed and len(wanted) == 1 and (rank := wanted.pop()) is not None:
            placed[op] = rank
    return [placed.get(op) for op in network.ops]
