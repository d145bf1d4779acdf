"""What docs/multi-device.md promises about calls and collectives."""

import dace
import numpy as np
import pytest

import libnodes
import shoal
from libnodes.collectives import Collective, transport
from tests.ranks import on

N, P = dace.symbol("N"), libnodes.RANKS
MULTIDEVICE = dace.ScheduleType.GPU_Multidevice


@dace.program
def talk(x: dace.float64[P, N], y: dace.float64[2, P, N], z: dace.complex128[P, 2], parts: dace.float64[P]):
    for g in dace.map[0:P] @ MULTIDEVICE:
        message = x[g] + 0
        libnodes.send(message, (g + 1) % P)
        message += 100
        libnodes.send(message, (g + 1) % P)
        y[0, g] = libnodes.recv(x[g], (g + P - 1) % P)
        y[1, g] = libnodes.recv(x[g], (g + P - 1) % P)
        z[g] = libnodes.allreduce(z[g], op="mean")
        parts[g] = np.sum(libnodes.scatter(x[g]))
    return np.sum(x), x[0] * 2


class Foreign:
    """An array of another library, which has only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.fixture(scope="module", params=on("cpu cpu", "cuda cuda"))
def program(request):
    with shoal.compile(talk, devices=request.param) as compiled:
        yield compiled


def arguments(n=4):
    x, z = np.arange(2.0 * n).reshape(2, n), np.array([[1j, 2], [3j, 4]])
    return {"x": x, "y": np.zeros((2, 2, n)), "z": z, "parts": np.zeros(2)}


def test_messages_are_copies_that_arrive_in_order_and_recv_leaves_its_argument(program):
    program(**(given := arguments()))
    np.testing.assert_array_equal(given["x"], x := arguments()["x"])
    np.testing.assert_array_equal(given["y"], [x[::-1], x[::-1] + 100])


def test_complex_numbers_are_averaged(program):
    program(**(given := arguments()))
    assert given["z"].tolist() == [[2j, 3]] * 2


def test_several_results_and_a_scalar_are_returned(program):
    total, doubled = program(**arguments())
    assert (total.tolist(), doubled.tolist()) == ([28], [0, 2, 4, 6])


def test_an_array_with_only_dlpack_is_written_in_place(program):
    given = arguments()
    program(**{name: Foreign(array) for name, array in given.items()})
    assert given["parts"].tolist() == [1, 5]


def test_arguments_go_by_position_and_name_but_only_once(program):
    x, *others = arguments().values()
    assert program(x, **dict(zip(["y", "z", "parts"], others, strict=True)), N=4)[0] == 28
    with pytest.raises(shoal.Error, match="'x' is given both by position and by name"):
        program(x, **arguments())
    with pytest.raises(shoal.Error, match="by position, but got 5 values"):
        program(x, *others, 4)
    with pytest.raises(shoal.Error, match="is the number of devices"):
        program(x, *others, num_ranks=3)


def test_the_graph_is_that_of_one_rank(program):
    found = [node for node, _ in program.sdfg.all_nodes_recursive()]
    assert sum(isinstance(node, Collective) for node in found) == 2
    assert not any(isinstance(node, dace.nodes.MapEntry) and node.schedule == MULTIDEVICE for node in found)


def test_an_axis_that_is_cut_must_be_a_multiple_of_the_ranks(program):
    with pytest.raises(shoal.Error, match="scatter cannot cut an axis of 5 into 2 equal parts"):
        program(**arguments(5))
    with pytest.raises(shoal.Error, match="cannot cut an axis of 5 into 2"):
        Collective("scatter", (5,), split_axis=0, ranks=2)


@pytest.mark.parametrize(
    ("op", "message"), [("max", "have no order"), ("prod", "NCCL cannot multiply complex numbers")]
)
def test_what_complex_numbers_lack_is_named(op, message):
    @dace.program
    def combine(z: dace.complex64[P, 2]):
        for g in dace.map[0:P] @ MULTIDEVICE:
            z[g] = libnodes.allreduce(z[g], op=op)

    with pytest.raises(shoal.Error, match=message):
        for node, state in list(combine.to_sdfg().all_nodes_recursive()):
            if isinstance(node, Collective):
                node.expand(state, transport.NCCL.name)
