"""The processes that hold an array's blocks, as this one sees them."""

import contextlib
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from libnodes.errors import Error, InputError
from shoal._runtime.host import memory_of
from shoal._runtime.ranks.segments import GpuSegment, HostSegment


@dataclass(frozen=True, eq=False)
class Block:
    #: A NumPy or CuPy array of bytes.
    memory: Any
    #: Through which a local rank maps it, from ``start`` on.
    segment: HostSegment | GpuSegment | None = None
    start: int = 0


@dataclass(frozen=True)
class Peers:
    """This process alone. The blocks of equal peers serve each other's programs."""

    #: Whether other processes hold blocks that this one cannot reach.
    are_apart = False

    def allocate(self, sizes: Sequence[int], gpus: Sequence[int | None]) -> dict[int, Block]:
        """The blocks that this process can reach, by rank."""
        return {rank: own_block(sizes[rank], gpus[rank]) for rank in range(len(sizes))}

    def touching(self, rank: int, block: Block) -> contextlib.AbstractContextManager:
        """The context in which to read or write a block."""
        return contextlib.nullcontext()

    def together(self, action: Callable[[], Any]) -> Any:
        """What ``action`` gives in the first process. All do it, and if one fails, all raise."""
        return action()


def own_block(size: int, gpu: int | None) -> Block:
    with (memory := memory_of(gpu)).current():
        return Block(memory.allocate(size)[: size or 1])


@dataclass(frozen=True)
class LocalPeers(Peers):
    """Ranks that this process starts. It owns their blocks, which so outlast them, but keeps no page of them."""

    #: Those of each rank. Memory lies near the cores that first touch it.
    cores: tuple[tuple[int, ...], ...]

    def allocate(self, sizes: Sequence[int], gpus: Sequence[int | None]) -> dict[int, Block]:
        blocks, starts, end = {}, {}, 0
        for rank, (size, gpu) in enumerate(zip(sizes, gpus, strict=True)):
            if gpu is None:
                starts[rank], end = end, end + (size // mmap.PAGESIZE + 1) * mmap.PAGESIZE
            else:
                blocks[rank] = Block((own := GpuSegment(size, gpu)).bytes, own)
        if starts:
            shared = HostSegment(end)
            blocks |= {
                rank: Block(shared.bytes[at : at + (sizes[rank] or 1)], shared, at) for rank, at in starts.items()
            }
        return blocks

    @contextlib.contextmanager
    def touching(self, rank: int, block: Block) -> Iterator[None]:
        own = os.sched_getaffinity(0)
        os.sched_setaffinity(0, own.intersection(self.cores[rank]) or own)
        try:
            yield
        finally:
            os.sched_setaffinity(0, own)
            if isinstance(block.segment, HostSegment):
                block.segment.forget_pages()


@dataclass(frozen=True, eq=False)
class MpiPeers(Peers):
    """The processes of an mpiexec, each with its own block. All must do the same with an array, in the same order."""

    world: Any
    are_apart = True
    __eq__, __hash__ = object.__eq__, object.__hash__

    def allocate(self, sizes: Sequence[int], gpus: Sequence[int | None]) -> dict[int, Block]:
        rank, blocks = self.world.rank, {}
        self.together(lambda: blocks.update({rank: own_block(sizes[rank], gpus[rank])}))
        return blocks

    def together(self, action: Callable[[], Any]) -> Any:
        result, failure = None, None
        try:
            result = action()
        except Exception as error:
            failure = error
        text = failure and (str(failure) if isinstance(failure, Error) else repr(failure))
        outcomes = self.world.allgather((result, text))
        if failure:
            raise failure
        for rank, (_, text) in enumerate(outcomes):
            if text:
                raise InputError(f"Rank {rank} failed. {text}")
        return outcomes[0][0]


def as_bytes(array: np.ndarray) -> np.ndarray:
    """A row-major array, as MPI and files take it."""
    return array.reshape(-1).view(np.uint8)
