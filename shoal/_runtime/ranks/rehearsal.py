"""Runs one rank of many with no others. Local copies stand for its messages, so its results mean nothing."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from shoal._compiler.build import Build
from shoal._devices import Device
from shoal._runtime.ranks import pmi
from shoal._runtime.ranks.in_process import InProcess
from shoal._runtime.ranks.rank import Rank
from shoal._runtime.sharded.peers import Block, Peers, own_block

CHOSEN: ContextVar[int | None] = ContextVar("rehearsed rank", default=None)


@contextlib.contextmanager
def of_rank(index: int) -> Iterator[None]:
    """Programs that start meanwhile are rehearsals of that rank."""
    token = CHOSEN.set(index)
    try:
        yield
    finally:
        CHOSEN.reset(token)


@dataclass(frozen=True)
class _Alone(Peers):
    rank: int

    def allocate(self, sizes: Sequence[int], gpus: Sequence[int | None]) -> dict[int, Block]:
        return {self.rank: own_block(sizes[self.rank], gpus[self.rank])}


class Rehearsal(InProcess):
    def __init__(self, build: Build, index: int, device: Device) -> None:
        super().__init__(Rank(build, index, device))
        self.peers = _Alone(index)
        self.rank.connect(self.rank.unique_id() if device.is_gpu else None, is_alone=True)
        pmi.unlink_own_memory()
