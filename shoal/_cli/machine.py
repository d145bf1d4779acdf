"""``shoal demo`` and ``shoal doctor``."""

from typing import Annotated

import typer
from rich.text import Text

from libnodes.errors import InputError
from shoal import _job, _launcher
from shoal._cli.options import AsJson, Devices, print_json, print_table
from shoal._compiler.progress import reporting
from shoal._tools.demo import run_demo
from shoal._tools.doctor import findings
from shoal._tools.self_test import self_test


def demo(devices: Devices = None) -> None:
    if not run_demo(devices):
        raise typer.Exit(1)


def doctor(
    as_json: AsJson = False,
    ranks: Annotated[bool, typer.Option("--ranks", help="Test and time the links between ranks instead.")] = False,
    devices: Annotated[
        str | None, typer.Option(help="For --ranks, as in cuda:0,cuda:1. The default is all GPUs.")
    ] = None,
) -> None:
    if ranks:
        return _test_ranks(devices, as_json)
    if devices:
        raise InputError("--devices is for --ranks. Give both, or neither.")
    found = list(findings())
    if as_json:
        print_json(found)
    else:
        status = {True: Text("found", "green"), False: Text("missing", "yellow")}
        print_table(
            ["", "", "Needed for", "Details"], ((i.name, status[i.found], i.needed_for, i.detail) for i in found)
        )
    if not found[0].found:
        raise typer.Exit(3)


def _test_ranks(devices: str | None, as_json: bool) -> None:
    is_first = _launcher.launched_size() == 1 or _job.world().rank == 0
    with reporting(None if is_first else False) as report:
        found = self_test(devices, report)
    if is_first and as_json:
        print_json(found)
    elif is_first:
        rows = ((r.rank, r.host, f"{r.device} {r.pci_address or ''}", r.transport) for r in found.ranks)
        print_table([">Rank", "Host", "Device", "Transport"], rows)
        verdicts = {True: Text("right", "green"), False: Text("WRONG", "red")}
        print_table(["", ""], ((name, verdicts[is_right]) for name, is_right in found.checks.items()))
        print(f"\nallreduce of 8 bytes: {found.latency_microseconds:.1f} us")
        print(f"allreduce of 8 MiB: {found.gigabytes_per_second:.1f} GB/s through each rank's link")
    if not all(found.checks.values()):
        raise typer.Exit(1)
