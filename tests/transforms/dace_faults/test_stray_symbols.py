"""A local copy whose size changes from tile to tile."""

import dace
import numpy as np
import pytest

import shoal
from tests.libnodes.codegen import rewrites
from transforms.dace_faults.stray_symbols import stray_symbols

N = dace.symbol("N")


@dace.program
def clamped(x: dace.float64[N], y: dace.float64[10]):
    for i in dace.map[0:10]:
        with dace.tasklet:
            a << x[min(i, N - 1)]  # noqa: F821
            b >> y[i]  # noqa: F821
            b = a  # noqa: F821, F841


def with_local_copy():
    sdfg = clamped.to_sdfg()
    assert rewrites.copy_in(sdfg)
    return sdfg


def test_a_call_needs_no_value_for_the_tile_s_index():
    sdfg, x, y = with_local_copy(), np.arange(7.0), np.zeros(10)
    assert "tile_i" in sdfg.arglist()  # once this fails, stray_symbols.py can go
    with shoal.compile(sdfg, devices="cpu") as program:
        program(x=x, y=y)
    assert y.tolist() == [0, 1, 2, 3, 4, 5, 6, 6, 6, 6]


@pytest.mark.parametrize("place", ["condition", "tasklet", "argument"])
def test_a_symbol_of_the_same_name_outside_the_map_is_still_needed(place):
    sdfg = with_local_copy()
    assert stray_symbols(sdfg) == {"tile_i"}
    state = sdfg.add_state_after(sdfg.sink_nodes()[0], condition="tile_i > 0" if place == "condition" else None)
    if place == "tasklet":
        tasklet = state.add_tasklet("set", {}, {"b": None}, "b = tile_i")
        state.add_edge(tasklet, "b", state.add_write("y"), None, dace.Memlet("y[0]"))
    elif place == "argument":
        sdfg.add_array("z", [dace.symbol("tile_i")], dace.float64)
    assert stray_symbols(sdfg) == set()


@pytest.mark.parametrize(("span", "code"), [("0:K", "b = 1"), ("0:8", "b = K")])
def test_a_symbol_that_is_not_declared_is_named(span, code):
    sdfg = dace.SDFG("undeclared")
    sdfg.add_array("y", [8], dace.float64)
    sdfg.add_state().add_mapped_tasklet("set", {"i": span}, {}, code, {"b": dace.Memlet("y[i]")}, external_edges=True)
    with pytest.raises(shoal.Error, match=r"uses the symbol K, .* add_symbol"):
        shoal.compile(sdfg, devices="cpu")
