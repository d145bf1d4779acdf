"""A statement does not overwrite what an earlier one has yet to read, though DaCe has put both in one state."""

import dace
import numpy as np
import pytest

import shoal
from tests.ranks import on
from transforms import GPUMultiTransformMap
from transforms.dace_faults import hazards


@dace.program
def combine(first, second):
    return first * 2 - second


@dace.program
def row_then_column(a: dace.float64[4], b: dace.float64[4, 4]):
    b[-1] = combine(a, b[:, 0])
    for i in dace.map[1:3]:
        b[i, 0] = a[i - 1] - 3


def test_dace_still_leaves_the_two_in_no_order():
    sdfg = row_then_column.to_sdfg()
    assert len(sdfg.nodes()) == 1
    hazards.read_before_overwriting(sdfg)
    labels = [
        node.label for state in sdfg.bfs_nodes() for node in state.nodes() if isinstance(node, dace.nodes.MapEntry)
    ]
    assert len(sdfg.nodes()) > 1
    assert labels[:2] == ["_Mult__map", "_Sub__map"]


@pytest.mark.parametrize("devices", on("cpu", "~cpu cpu", "cuda"))
def test_the_read_comes_first(devices):
    sdfg, a, b = row_then_column.to_sdfg(), np.arange(4.0), np.full((4, 4), 10.0)
    if len(devices) > 1:
        sdfg.apply_transformations_repeated(GPUMultiTransformMap)
    with shoal.compile(sdfg, devices=devices) as program:
        program(a, b)
    assert b[3].tolist() == [-10, -8, -6, -4]
    assert b[1:3, 0].tolist() == [-3, -2]


def copy_then_add_around(a: dace.float64[8, 7], c: dace.float64[8, 7]):
    a[:6, :] = a[2:, :] + a[2:, :]
    a[-1] = a[-2]
    for i in dace.map[1:8]:
        a[(i + 1) % 8, 5] += 5 + c[i, 0]


def read_around_then_overwrite(a: dace.float64[8, 7], c: dace.float64[8, 7]):
    for i in dace.map[0:8]:
        c[i, 0] = a[(i + 1) % 8, 5] * 2
    a[2:5, :] = 1


def copy_over_a_copy(a: dace.float64[8, 7], c: dace.float64[8, 7]):
    some = a[1::4, 0]
    some *= c[1::4, 3]
    a[3:5, -1] = some
    a[:, -1] = a[:, 3]


def fill_then_copy_then_add(a: dace.float64[8, 7], c: dace.float64[8, 7]):
    a[:] = c * 3
    a[:, 0] = a[:, 1]
    for i in dace.map[1:8]:
        a[i, -2] += c[1, 0]


def shift_then_fill_backwards(a: dace.float64[8, 7], c: dace.float64[8, 7]):
    a[:6] = a[1:7, :]
    for i in dace.map[0:7:3]:
        a[6 - i, :] = 2


def update_twice_then_overwrite_what_was_read(a: dace.float64[8, 7], c: dace.float64[8, 7]):
    a[-1, 1] += a[-1, -2]
    a[:, 0] += a[:, 2]
    for i in dace.map[1:8]:
        a[i, 2] = c[i, 1]
    for i in dace.map[1:8]:
        a[1, 1] += c[i, -1]
    a[:, 2] = a[:, 0] - 1


def copy_onto_itself_beside_other_writes(a: dace.float64[8, 7], c: dace.float64[8, 7]):
    a[:, -1] = a[:, -2] + a[:, 1]
    a[:, -2] = a[:, 1] + a[:, -1]
    c[:, -1] = c[:, -1]
    for i in dace.map[1:8]:
        c[i, 0] *= a[i, 2]
    c[:, 2] = a[:, -2] + a[:, -2]


def fill_halves_backwards_then_a_part(a: dace.float64[8, 7], c: dace.float64[8, 7]):
    for i in dace.map[0:8:2]:
        a[(6 - i) // 2, :] = 2
    a[1:6] = 5


@pytest.mark.parametrize(
    ("function", "simplify"),
    [
        (shift_then_fill_backwards, None),
        (copy_onto_itself_beside_other_writes, True),
        (update_twice_then_overwrite_what_was_read, None),
        (update_twice_then_overwrite_what_was_read, True),
        (copy_then_add_around, None),
        (copy_then_add_around, False),
        (read_around_then_overwrite, True),
        (copy_over_a_copy, None),
        (fill_then_copy_then_add, None),
    ],
)
def test_statements_keep_their_order(function, simplify, device):
    found, expected = (np.arange(112.0).reshape(2, 8, 7) for _ in range(2))
    source = dace.program(function)
    with shoal.compile(source if simplify is None else source.to_sdfg(simplify=simplify), devices=device) as program:
        program(*found)
    function(*expected)
    np.testing.assert_array_equal(found, expected)


def copy_then_permute(a: dace.float64[12, 6], c: dace.float64[12, 6]):
    a[8:, :] = c[8:, :] * 2
    a[-1] = a[-2]
    for i in dace.map[0:12]:
        a[(5 * i) % 12, 3] = c[i, 0]
    a[4:6, :] += 1


@pytest.mark.parametrize(
    "function",
    [
        copy_then_add_around,
        copy_then_permute,
        copy_over_a_copy,
        fill_then_copy_then_add,
        shift_then_fill_backwards,
        fill_halves_backwards_then_a_part,
    ],
)
def test_writes_whose_order_dace_has_lost_are_refused(function):
    with pytest.raises(shoal.Error, match="lost the order of two writes to a"):
        shoal.compile(dace.program(function).to_sdfg(), devices="cpu")


def test_a_periodic_or_squared_index_that_cannot_meet_another_write_is_taken():
    def apart(a: dace.float64[12, 6], b: dace.float64[12, 6], c: dace.float64[12, 6]):
        a[8:, :] = c[8:, :] * 2
        b[11, :] = c[8, :] * 2
        for i in dace.map[0:6]:
            a[(i + 1) % 6, 3] = c[i, 0]
        for i in dace.map[0:4]:
            b[i * i, 3] = c[i, 0]

    found, expected = (np.arange(216.0).reshape(3, 12, 6) for _ in range(2))
    with shoal.compile(dace.program(apart).to_sdfg(), devices="cpu") as program:
        program(*found)
    apart(*expected)
    np.testing.assert_array_equal(found, expected)


def test_a_copy_within_an_array_comes_before_a_later_write_to_its_source(device):
    def copy_then_update(a: dace.float64[3, 4]):
        row = a[0]
        row -= 2
        a[1] = row
        odd = a[0, 1::2]
        a[0, 1::2] += odd

    found, expected = (np.arange(12.0).reshape(3, 4) for _ in range(2))
    with shoal.compile(dace.program(copy_then_update), devices=device) as program:
        program(found)
    copy_then_update(expected)
    np.testing.assert_array_equal(found, expected)


def test_a_result_that_dace_declares_as_a_view_may_be_sliced():
    def flipped_row(a: dace.float64[4, 4]):
        row = np.flip(a[2], axis=0)
        a[0:, 2] = row

    found, expected = (np.arange(16.0).reshape(4, 4) for _ in range(2))
    with shoal.compile(dace.program(flipped_row).to_sdfg(simplify=False), devices="cpu") as program:
        program(found)
    flipped_row(expected)
    np.testing.assert_array_equal(found, expected)


def read_after_a_copy(a: dace.int32[8, 7], c: dace.int32[8, 7]):
    a[0:] = a % 2
    a[-1] = a[-2]
    for i, j in dace.map[0:8:3, 0:6:3]:
        c[i, j] = a[(i - 1) % 8, 6 - j] * a[i // 2, 1]


def read_before_a_copy(a: dace.int32[8, 7], c: dace.int32[8, 7]):
    a[0:] = a % 2
    for i, j in dace.map[0:8:3, 0:6:3]:
        c[i, j] = a[(i - 1) % 8, 6 - j] * a[i // 2, 1]
    a[-1] = a[-2]


def test_a_periodic_read_that_simplification_moved_before_a_write_is_refused():
    """DaCe does that only for some spellings of this program, so the test moves the read itself."""
    (state,) = (sdfg := dace.program(read_after_a_copy).to_sdfg()).states()
    (copy,) = (edge for edge in state.edges() if str(edge.src) == str(edge.dst) == "a")
    for edge in state.out_edges(copy.dst):
        state.remove_edge(edge)
        state.add_edge(copy.src, None, edge.dst, edge.dst_conn, edge.data)
    with pytest.raises(shoal.Error, match="read a before the write in line"):
        shoal.compile(sdfg, devices="cpu")
    for function, source in [
        (read_after_a_copy, dace.program(read_after_a_copy)),
        (read_after_a_copy, dace.program(read_after_a_copy).to_sdfg(simplify=False)),
        (read_before_a_copy, dace.program(read_before_a_copy).to_sdfg()),
    ]:
        found = [np.ones((8, 7), np.int32), np.zeros((8, 7), np.int32)]
        found[0][-2] = 0
        function(*(expected := [x.copy() for x in found]))
        with shoal.compile(source, devices="cpu") as program:
            program(*found)
        np.testing.assert_equal(found, expected)


def test_a_copy_reads_a_column_before_an_update_of_every_other_row(device):
    N, M = dace.symbol("N"), dace.symbol("M")

    def copy_then_flip(a: dace.bool_[N, M], b: dace.float64[N, M], c: dace.bool_[N, M]):
        a[0:, 2:] = b[0:, 2:] < -1.5
        a[:, 0] = a[:, 1]
        a[:-1:2, 1:] ^= c[1::2, 1:]

    (found, expected, c), b = np.ones((3, 8, 6), bool), np.zeros((8, 6))
    with shoal.compile(dace.program(copy_then_flip).to_sdfg(), devices=device) as program:
        program(found, b, c)
    copy_then_flip(expected, b, c)
    np.testing.assert_array_equal(found, expected)
