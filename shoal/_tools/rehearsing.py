"""``shoal bench --rehearse``: how a program would scale, from one device."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from libnodes.errors import InputError, MachineError
from shoal._compiler.parallel import hardware_of
from shoal._compiler.progress import Report
from shoal._devices import Device, threads
from shoal._job import local_seats
from shoal._launcher import launched_size
from shoal._runtime.program import Program
from shoal._runtime.ranks import environment, rehearsal
from shoal._tools import inputs, latency

#: The busiest rank is looked for among this many, which are spread evenly.
_MOST_TRIED = 8


@dataclass(frozen=True)
class Rehearsed:
    """Times are the medians of calls, in milliseconds."""

    ranks: int
    busiest_rank: int
    measured: float
    #: The bytes and the rounds of messages that would cross that rank's link, and how long they would take.
    link_bytes: int
    link_rounds: int
    predicted_on_links: float
    assumed_link: str
    #: These are None if the whole does not fit.
    measured_on_one_device: float | None
    predicted_efficiency: float | None
    #: CPU ranks share caches and memory. So many of them fit the cores, and this is the busiest's time among those.
    ranks_at_once: int
    measured_among_others: float

    @property
    def predicted(self) -> float:
        return self.measured_among_others + self.predicted_on_links


def rehearse(
    start: Callable[[list[str]], Any],
    arguments: Callable[[Any], Mapping[str, Any]],
    devices: Sequence[Device],
    ranks: int,
    seconds: float,
    report: Report,
) -> Rehearsed:
    """``start`` compiles the program for a list of devices, and ``arguments`` gives those of a call."""
    if len(devices) > 1 or launched_size() > 1:
        raise InputError("--rehearse runs on one device, in one process. Name one in --devices, and use no launcher.")
    everyone = [devices[0]] * ranks
    hardware = hardware_of(everyone, local_seats(everyone))
    link, found = hardware.within_node, []
    tried = np.unique(np.linspace(0, ranks - 1, _MOST_TRIED).round().astype(int)).tolist()
    for rank in tried:
        report(f"Rehearsing rank {rank}")
        with rehearsal.of_rank(rank), start(list(map(str, everyone))) as program:
            time = median(resident_call(program, arguments(program)), seconds / len(tried))
            status = _running(program)[0].rank.status
            on_links = (status.link_rounds * link.latency + status.link_bytes / link.bandwidth) * 1e3
            found.append((time + on_links, rank, time, status.link_bytes, status.link_rounds, on_links))
    _, busiest, time, link_bytes, rounds, on_links = max(found)
    cores = len(os.sched_getaffinity(0))
    count = 1 if devices[0].is_gpu else max(min(ranks, cores // (devices[0].threads or threads(1, cores))), 1)
    crowded = time
    if count > 1:
        report(f"Rehearsing {count} ranks side by side")
        with contextlib.ExitStack() as stack:
            calls = []
            for rank in range(busiest, busiest + count):
                with rehearsal.of_rank(rank % ranks):
                    program = stack.enter_context(start(list(map(str, everyone))))
                    calls.append(resident_call(program, arguments(program)))
                    calls[-1]()
            crowded = _among_others(calls, environment.share_cores(everyone[:count]), seconds / 2)
    report("Measuring on one device")
    alone = None
    with contextlib.suppress(MachineError), start([str(devices[0])]) as program:
        alone = median(resident_call(program, arguments(program)), seconds / 2)
    assumed = f"{link.bandwidth / 1e9:g} GB/s and {link.latency * 1e6:g} us a round, as for {hardware.name}"
    efficiency = alone and alone / ranks / (crowded + on_links)
    return Rehearsed(ranks, busiest, time, link_bytes, rounds, on_links, assumed, alone, efficiency, count, crowded)


def _among_others(calls: Sequence[Callable[[], object]], shares: Sequence[list[int]], seconds: float) -> float:
    """The time of the first call, while the others repeat. Each has its share of the cores."""
    is_done = threading.Event()

    def repeat(call: Callable[[], object], cores: list[int]) -> float:
        try:
            os.sched_setaffinity(0, cores)
            while call is not calls[0] and not is_done.is_set():
                call()
            return median(call, seconds) if call is calls[0] else 0
        finally:
            is_done.set()

    with ThreadPoolExecutor(len(calls)) as pool:
        return max(pool.map(repeat, calls, shares))


def median(call: Callable[[], object], seconds: float) -> float:
    return latency.measure(call, seconds).milliseconds["p50"]


def resident_call(program: Any, arguments: Mapping[str, Any]) -> Callable[[], object]:
    """A call whose arrays stay on the ranks, where those can keep them."""
    placer, is_model = _running(program)[1], isinstance(program, Program)
    names = {n: port.array for n, port in program.inputs.items()} if is_model else program._renamed
    arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    kept = {
        n: program.put(n, a) for n, a in arrays.items() if len(program._devices) > 1 and placer.keeps(names.get(n, n))
    }
    others = inputs.on_device({name: arrays[name] for name in arrays.keys() - kept.keys()}, program._devices[0])
    given = {**arguments, **kept, **others}
    return functools.partial(program.run, given) if is_model else functools.partial(program, **given)


def _running(program: Any) -> tuple[Any, Any]:
    """Its executor and its placer."""
    if isinstance(program, Program):
        return (model := program._latest()).ranks, model._placer
    return program._executor, program._placer
