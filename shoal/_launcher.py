"""Whether an mpiexec or srun started this process."""

import contextlib
import os


def launched_size() -> int:
    """The number of processes that were started together with this one."""
    names = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"]
    if _is_typed_into_srun():
        names = names[: 2 if "MPI_LOCALRANKID" in os.environ else 1]  # only an mpiexec in that shell counts
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), 1)


def _is_typed_into_srun() -> bool:
    """The task of `srun --pty bash` is the shell, which gives each command a process group of its own."""
    with contextlib.suppress(KeyError, ValueError, OSError):
        return "SLURM_PTY_PORT" in os.environ and os.getpgid(int(os.environ["SLURM_TASK_PID"])) != os.getpgrp()
    return False
