"""The server's side of PMI-1, the protocol through which the ranks of an MPICH find each other.

MPICH's own mpiexec would listen on a TCP port, and would hide which rank failed first. Here each rank inherits a
socket instead.
"""

import contextlib
import functools
import re
import secrets
import selectors
import socket
import threading
from collections.abc import Sequence
from pathlib import Path

_FIXED_REPLIES = {
    "init": "response_to_init pmi_version=1 pmi_subversion=1 rc=0",
    "get_maxes": "maxes kvsname_max=256 keylen_max=64 vallen_max=1024 rc=0",
    "get_appnum": "appnum appnum=0 rc=0",
    "get_universe_size": "universe_size size=-1 rc=0",
    "finalize": "finalize_ack rc=0",
}


def serve(connections: Sequence[socket.socket]) -> str:
    """Answers the ranks in a thread, which ends when all have gone. Gives the name of their job."""
    job = f"shoal_{secrets.token_hex(8)}"
    threading.Thread(target=_serve, args=(connections, job), name="shoal-pmi", daemon=True).start()
    return job


def unlink_own_memory() -> None:
    """MPICH's shared memory has a name until MPI_Finalize, which a killed process never reaches. This drops it."""
    for path in set(re.findall(r"/dev/shm/mpich_\w+$", Path("/proc/self/maps").read_text(), re.MULTILINE)):
        Path(path).unlink(missing_ok=True)


def unlink_memory_of(job: str) -> None:
    """The same for ranks that ended while they started. MPICH names the memory after the job's FNV-1a hash."""
    digest = functools.reduce(lambda h, byte: (h ^ byte) * 16777619 % 2**32, job.encode(), 2166136261)
    for path in Path("/dev/shm").glob(f"mpich_*_{digest:x}_*"):
        with contextlib.suppress(OSError):
            path.unlink()


def _serve(connections: Sequence[socket.socket], job: str) -> None:
    values = {"PMI_process_mapping": f"(vector,(0,1,{len(connections)}))"}
    waiting: list[socket.socket] = []
    with selectors.DefaultSelector() as selector:
        for connection in connections:
            selector.register(connection, selectors.EVENT_READ, connection.makefile("rb", buffering=0))
        while selector.get_map():
            for key, _ in selector.select():
                connection = next(found for found in connections if found is key.fileobj)
                if not (request := _read(key.data)):
                    selector.unregister(connection)
                    key.data.close()
                    connection.close()
                elif request["cmd"] == "barrier_in":
                    waiting.append(connection)
                elif reply := _answer(request, values, job):
                    _write(connection, reply)
                if len(waiting) == len(connections):
                    while waiting:
                        _write(waiting.pop(), "barrier_out rc=0")


def _answer(request: dict[str, str], values: dict[str, str], job: str) -> str | None:
    if request["cmd"] == "get_my_kvsname":
        return f"my_kvsname kvsname={job} rc=0"
    if request["cmd"] == "put":
        values[request["key"]] = request["value"]
        return "put_result rc=0"
    if request["cmd"] == "get":
        known = request["key"] in values
        return f"get_result rc=0 value={values[request['key']]}" if known else "get_result rc=-1 msg=unknown_key"
    if request["cmd"] == "abort":
        return "abort_ack rc=-1"  # the rank then exits by itself, and is reported like any other that does
    return _FIXED_REPLIES.get(request["cmd"], "unknown rc=-1 msg=unsupported_command")


def _read(stream: socket.SocketIO) -> dict[str, str]:
    try:
        return dict(word.split("=", 1) for word in stream.readline().decode().split() if "=" in word)
    except OSError:
        return {}


def _write(connection: socket.socket, reply: str) -> None:
    try:
        connection.sendall(f"cmd={reply}\n".encode(), socket.MSG_NOSIGNAL)
    except OSError:
        return  # the launcher hears of a dead rank on its own channel
