"""Names that mean something in C++, and the code that a program gets in different processes."""

import os
import subprocess
import sys
from unittest import mock

import dace
import numpy as np
import pytest

import shoal
from libnodes.environments import Environment
from tests.ranks import on
from transforms import GPUMultiTransformMap

long, EOF = dace.symbol("long"), dace.symbol("EOF")


@dace.program
def scale(this, union):
    for register in dace.map[0:long]:
        this[register] = this[register] * union


@dace.program
def new(new: dace.float64[long], _in: dace.float64[long], errno: dace.float64, std: dace.int64[1]):
    delete = new * errno
    for switch in range(EOF):
        M_PI = delete[switch] + 1
        if M_PI > 0:
            std[0] += switch
    for int32_t in dace.map[0:long]:
        with dace.tasklet:
            double << delete[int32_t]  # noqa: F821
            signed = double + 1  # noqa: F821
            static = signed * 2
            static >> _in[int32_t]
    scale(_in, errno)
    new[:] = np.maximum(delete, _in)
    return delete


@pytest.mark.parametrize("devices", on("cpu", "~cpu cpu", "cuda", "cuda cuda"))
def test_any_name_can_be_used(devices):
    source = new
    if len(devices) > 1:
        source = new.to_sdfg()
        source.name = "all"
        source.apply_transformations_repeated(GPUMultiTransformMap)
    x, y, count = np.arange(5.0), np.zeros(5), np.zeros(1, np.int64)
    with shoal.compile(source, devices=devices) as program:
        returned = program(new=x, _in=y, errno=3.0, std=count, EOF=4)
        with pytest.raises(shoal.Error, match=r"'_in' must have the shape \[long\]"):
            program(x, np.zeros(4), 3.0, count, EOF=4)
    assert returned.tolist() == [0, 3, 6, 9, 12]
    assert x.tolist() == y.tolist() == [6, 24, 42, 60, 78]
    assert count[0] == 6


def test_dace_still_writes_names_as_they_are():
    assert "double * __restrict__ new" in new.to_sdfg().generate_code()[0].clean_code


_COMPILE = """
import sys
from unittest import mock
import dace, numpy as np
import libnodes, shoal
from transforms import GPUMultiTransformMap

@dace.program
def mixed(a: dace.float64[2, 8], b: dace.float64[8]):
    b += np.maximum(a[0], a[1])
    b[0] += b[1]
    for g in dace.map[0:2] @ dace.ScheduleType.GPU_Multidevice:
        a[g] = libnodes.allreduce(a[g])

sdfg = mixed.to_sdfg()
sdfg.apply_transformations_repeated(GPUMultiTransformMap)
from shoal._runtime import sdfg_program
sdfg_program.launch = lambda build, *others: sys.exit(print(build.folder))
shoal.compile(sdfg, devices=["cpu"] * 2)
"""


@pytest.mark.slow
def test_a_program_has_one_cache_key_in_every_process(tmp_path):
    (script := tmp_path / "script.py").write_text(_COMPILE)
    settings = [os.environ | {"PYTHONHASHSEED": seed, "MPI4PY_RC_INITIALIZE": "0"} for seed in "12"]
    folders = {subprocess.check_output([sys.executable, script], env=variables, text=True) for variables in settings}
    assert len(folders) == 1
    assert os.path.isdir(folders.pop().strip())


def test_dace_still_takes_environments_in_the_order_of_a_set():
    kinds = [type(f"Order{n}", (Environment,), {"__module__": __name__}) for n in range(12)]
    with mock.patch.object(dace.library, "get_environment", {kind.__name__: kind for kind in kinds}.get):
        found = dace.library.get_environments_and_dependencies({kind.__name__ for kind in kinds})
    assert found != sorted(kinds, key=lambda kind: kind.__name__) != found[::-1] and found != kinds
