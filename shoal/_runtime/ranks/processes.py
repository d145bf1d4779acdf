"""Starts the processes of local ranks, talks to them, and sees to it that none outlives its launcher."""

import contextlib
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from libnodes.collectives.mpi import Mpi
from libnodes.errors import InputError, MachineError
from shoal._runtime.ranks import channel, watch
from shoal._runtime.ranks.bell import SPIN, Bell
from shoal._runtime.ranks.segments import HostSegment

#: Seconds that ranks may take to start. Loading CUDA from a slow file system can take minutes.
_START_TIMEOUT = 600.0
#: Seconds that an mpiexec gets to end its ranks, and that killed ranks get to give back their GPUs.
_GRACE, _TEARDOWN = 4.0, 30.0
#: MPICH takes 5.4 MB of /dev/shm for each rank.
_SHARED_MEMORY_PER_RANK = 8 << 20

_live: "weakref.WeakSet[Processes]" = weakref.WeakSet()


class Processes:
    """One process for each of ``names``. With ``mpi``, they form an MPI job. Any failure ends them all.

    Their parent is Open MPI's mpiexec, or else :func:`worker.supervise`. Neither runs the user's script.
    """

    def __init__(self, names: Sequence[str], mpi: Mpi | None, environment: Mapping[str, str], timeout: float) -> None:
        self.names, self.pids, self._timeout = names, list[int](), timeout
        self._uses_mpi, self._is_starting = mpi is not None, True
        self._channels: list[socket.socket] = []
        self._control: socket.socket | None = None
        self._sockets: list[socket.socket] = []
        self._children: list[subprocess.Popen] = []
        self._gone: list[int] = []
        self._finalizer = weakref.finalize(self, _end, self._sockets, self._children, bool(mpi and mpi.is_open_mpi))
        _live.add(self)
        try:
            if mpi and mpi.is_open_mpi:
                self._start_through(mpi.mpiexec, environment)
            else:
                self._start_directly(environment, with_pmi=mpi is not None)
        except BaseException:
            self.close()
            raise
        self._rank_of = {connection.fileno(): rank for rank, connection in enumerate(self._channels)}
        self._poll = select.poll()
        for connection in self._channels:
            self._poll.register(connection, select.POLLIN)
        if self._control is None:
            threading.Thread(target=_note_first_gone, args=(self._rank_of, self._gone), daemon=True).start()

        count = len(names)
        memory, spin = HostSegment(Bell.size(count)), SPIN if count < len(os.sched_getaffinity(0)) else 0.0
        self._bell = Bell(memory.bytes, count, spin)
        self._bell.prepare()
        self._tell([{"do": "listen", "index": n, "ranks": count, "spin": spin} for n in range(count)], [memory.file])

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive

    def close(self) -> None:
        self._finalizer()

    def _spawn(self, launcher: list[str], call: str, environment: Mapping[str, str], files: Sequence[int] = ()) -> None:
        path = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[3])]
        # Collecting garbage would take much of the time of the imports.
        imports = "gc.disable(); from shoal._runtime.ranks import worker; gc.freeze(); gc.enable()"
        code = f"import gc, sys; sys.path[:] = {path!r}; {imports}; worker.{call}"
        command = [*launcher, sys.executable, "-c", code]
        # In a session of its own, a rank does not see the terminal's Ctrl-C. The launcher ends it.
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "pass_fds": files, "start_new_session": True}
        try:
            self._children.append(
                subprocess.Popen(command, env={**environment, "OPENBLAS_NUM_THREADS": "1"}, **options)
            )
        except OSError as error:
            raise MachineError(f"Cannot start the ranks with {command[0]}: {error}.") from error

    def _start_directly(self, environment: Mapping[str, str], with_pmi: bool) -> None:
        with contextlib.ExitStack() as stack:
            files = []
            for _ in range(len(self.names) + 1):
                ours, theirs = channel.pair()
                self._sockets.append(ours)
                files.append(stack.enter_context(theirs).fileno())
            self._spawn([], f"supervise({files[0]}, {files[1:]}, {with_pmi})", environment, files)
        self._control, *self._channels = self._sockets
        if not _is_readable(self._control, _START_TIMEOUT) or not (started := channel.receive(self._control)[0]):
            raise MachineError(f"{sys.executable} did not start the ranks. Its own message, if any, is above.")
        self.pids = started["pids"]

    def _start_through(self, mpiexec: str, environment: Mapping[str, str]) -> None:
        count, arrived = len(self.names), dict[int, tuple[socket.socket, int]]()
        listener, name = channel.listen(count)
        options = ["--oversubscribe", "--bind-to", "none", "--allow-run-as-root", "--host", "localhost"]
        with listener:
            listener.settimeout(watch.INTERVAL)
            self._spawn([mpiexec, *options, "-n", str(count)], f"join({name!r})", environment)
            deadline = time.monotonic() + _START_TIMEOUT
            while len(arrived) < count:
                if self._children[0].poll() is not None or time.monotonic() > deadline:
                    raise MachineError(f"{mpiexec} did not start {count} ranks. Its own message, if any, is above.")
                with contextlib.suppress(TimeoutError):
                    connection, _ = listener.accept()
                    if (pid := channel.peer_process(connection)) is None:
                        connection.close()
                        continue
                    self._sockets.append(connection)
                    if (hello := channel.receive(connection)[0]) is not None:
                        arrived[hello["rank"]] = (connection, pid)
        self._channels = [arrived[rank][0] for rank in range(count)]
        self.pids = [arrived[rank][1] for rank in range(count)]

    def ask(self, messages: Sequence[dict[str, Any]], files: Sequence[int] = (), is_start: bool = False) -> list[Any]:
        """Sends each rank its message, and gives the replies in the same order.

        While it starts, a rank may have no pulse for long, since Python loads a library with all its threads held.
        """
        return self._tell(messages, files, self._bell, is_start)

    def _tell(
        self, messages: Sequence[dict[str, Any]], files: Sequence[int], bell: Bell | None = None, is_start: bool = True
    ) -> list[Any]:
        deadline, replies, self._is_starting = time.monotonic() + _START_TIMEOUT, dict[int, Any](), is_start
        pulses = watch.PulseWatch(self._bell.pulses, self._timeout)
        try:
            if bell:
                bell.ring(is_call=False)
            for rank, connection in enumerate(self._channels):
                with contextlib.suppress(OSError):  # a rank that has gone is found below
                    channel.send(connection, messages[rank], files)
            while len(replies) < len(self._channels):
                replies |= self._replies(watch.INTERVAL)
                if time.monotonic() > deadline:
                    raise MachineError(f"The ranks were not ready after {_START_TIMEOUT:g} s.")
                if not is_start:
                    self._check_pulses(pulses)
        except BaseException:  # also Ctrl-C: ranks in the middle of a collective cannot be used again
            self.close()
            raise
        return [replies[rank] for rank in range(len(messages))]

    def run(self, stuck: Callable[[], str | None]) -> None:
        """Lets every rank run its program. ``stuck`` is asked now and then for a reason to give up."""
        bell, running = self._bell, len(self._channels)
        errors: dict[int, Any] = {}
        pulses = None  # a short call needs none
        try:
            bell.ring(is_call=True)
            while running:
                has_answered = bell.await_answer(watch.INTERVAL)
                running -= has_answered
                if not has_answered or bell.flags.has_failed:
                    errors |= self._replies(0)
                if not has_answered:
                    if reason := stuck():
                        raise MachineError(reason)
                    self._check_pulses(pulses := pulses or watch.PulseWatch(bell.pulses, self._timeout))
        except BaseException:
            self.close()
            raise
        if errors:
            raise InputError(errors[min(errors)]["error"])

    def _check_pulses(self, pulses: watch.PulseWatch) -> None:
        if (rank := pulses.stopped()) is not None:
            raise MachineError(
                f"The call timed out after {self._timeout:g} s, waiting for rank {rank} ({self.names[rank]}, process "
                f"{self.pids[rank]}), which is stopped or frozen. All ranks were ended, and the next call starts new "
                "ones. To hold a rank in a debugger, give shoal.compile a longer `timeout`."
            )

    def _replies(self, seconds: float) -> dict[int, Any]:
        """Those that are there, or the first that come within ``seconds``. Raises if a rank has failed or gone."""
        ranks = (self._rank_of[file] for file, _ in self._poll.poll(seconds * 1000))
        return {rank: self._checked(rank, channel.receive(self._channels[rank])[0]) for rank in ranks}

    def _checked(self, rank: int, reply: Any) -> Any:
        if reply is None or (reply and not reply.get("finished", True)):
            raise self._failure(rank, reply)
        return reply

    def _failure(self, rank: int, reply: dict[str, Any] | None) -> MachineError:
        """The error for the rank that failed first. Its peers may fail because of it, and be heard from sooner."""
        time.sleep(watch.INTERVAL)
        ends, codes = dict.fromkeys(self._gone[:1], "has ended"), {}
        if self._control is not None:
            while _is_readable(self._control, 0) and (end := channel.receive(self._control)[0]):
                codes[end["rank"]] = end["code"]
            # A rank that MPI ends because of a dead peer exits with a status; the peer itself got a signal.
            ends = {at: _describe(code) for at, code in sorted(codes.items(), key=lambda item: item[1] >= 0)}
        if reply is not None and not ends:  # a process with a GPU closes its channel long before it has ended
            ends = {self._rank_of[file]: "has ended" for file, event in self._poll.poll(0) if event & select.POLLHUP}
        may_lack_memory = self._uses_mpi and (self._is_starting or -signal.SIGBUS in codes.values())
        cause = _lack_of_shared_memory(len(self.names)) if may_lack_memory else ""
        if reply is not None and not ends:
            return MachineError(f"Rank {rank} ({self.names[rank]}) failed. {reply['error']}{cause}")
        rank, how = next(iter(ends.items()), (rank, "has ended"))
        return MachineError(
            f"Rank {rank} ({self.names[rank]}, process {self.pids[rank]}) {how}. All ranks were stopped.{cause}"
        )


def _is_readable(connection: socket.socket, seconds: float) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


def _lack_of_shared_memory(ranks: int) -> str:
    """A sentence on it, if there is one. MPI does not check, and dies of a bus error when it touches the memory."""
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    if free >= (needed := ranks * _SHARED_MEMORY_PER_RANK):
        return ""
    return (
        f" /dev/shm has only {free / 2**20:.3g} MB free, and MPI needs up to {needed >> 20} MB there. "
        "Free some space in it, or enlarge it, as with `docker run --shm-size=1g`."
    )


def _describe(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"


def _note_first_gone(rank_of: dict[int, int], gone: list[int]) -> None:
    """An mpiexec ends all ranks soon after the first, so which that was must be seen when it happens."""
    poll = select.poll()
    for file in rank_of:
        poll.register(file, select.POLLRDHUP)
    gone += [rank_of[file] for file, _ in poll.poll()]


def _end(sockets: list[socket.socket], children: list[subprocess.Popen], is_mpiexec: bool) -> None:
    for connection in sockets:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        connection.close()
    for child in children:
        child.send_signal(signal.SIGCONT)  # whoever stopped a rank may have stopped it too
        # It ends by itself once its ranks have, and an mpiexec then removes its files.
        for patience, stronger in ((_GRACE if is_mpiexec else _TEARDOWN, child.terminate), (_GRACE, child.kill)):
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(patience)
            stronger()
        child.wait()


def _disown_after_fork() -> None:
    """A forked child must neither end its parent's ranks, nor keep them alive by holding their channels."""
    for processes in list(_live):
        processes._finalizer.detach()
        for connection in processes._sockets:
            connection.close()


os.register_at_fork(after_in_child=_disown_after_fork)
