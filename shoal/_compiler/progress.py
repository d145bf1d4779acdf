"""Shows what a compile is doing."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

Report = Callable[[str], None]


def silent(step: str) -> None:
    """The report that shows nothing."""


@contextlib.contextmanager
def reporting(show: bool | None) -> Iterator[Report]:
    """Gives the function to call with each step. By default, steps are shown only on a terminal."""
    console = Console(stderr=True)
    if console.is_terminal and show is not False:
        columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
            task = progress.add_task("", total=None)
            yield lambda step: progress.update(task, description=step)
    else:
        yield (lambda step: print(f"shoal: {step}", file=sys.stderr)) if show else silent
