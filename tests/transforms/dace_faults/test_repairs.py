"""Programs that DaCe gets wrong give NumPy's results or are refused, whoever parses them."""

import faulthandler
import itertools
import linecache
import os
import signal
from unittest import mock

import dace
import numpy as np
import pytest

import shoal
from shoal._tools.sdfg_subject import read_sdfg
from tests.ranks import on, one_after_another
from tests.transforms.dace_faults import samples
from tests.transforms.dace_faults.samples import REFUSED, REPAIRED, SPOILED, M, N, arguments, in_python
from transforms import GPUMultiTransformMap
from transforms.dace_faults import repairs, symbolic_math, temporaries
from transforms.lifting.passes import StatementPass

PROGRAMS = list(itertools.chain(*REPAIRED.values()))
SIZES = [(6, 8), (3, 2)]


def named(function, sdfg):
    sdfg.name = function.__name__
    return sdfg


def differing(function, found, n, m):
    expected = in_python(function, n, m)
    return [name for name, value in expected.items() if not np.array_equal(found[name], value, equal_nan=True)]


def wrong_of(program, functions):
    wrong = []
    for n, m in SIZES:
        given = {function: arguments(function, n, m) for function in functions}
        program(**{f"{f.__name__}_{name}": array for f in functions for name, array in given[f].items()})
        wrong += [(f.__name__, n, m, names) for f in functions if (names := differing(f, given[f], n, m))]
    return wrong


def test_programs_that_shoal_parses_equal_numpy(device):
    graphs = [named(function, repairs.parse(dace.program(function))) for function in PROGRAMS]
    with shoal.compile(one_after_another("repaired", graphs), devices=device) as program:
        assert wrong_of(program, PROGRAMS) == []


@pytest.mark.parametrize("devices", on("~cpu cpu", "cuda cuda"))
def test_programs_that_the_user_parsed_and_split_equal_numpy(devices):
    graphs = [named(f, dace.program(f).to_sdfg(simplify=f not in SPOILED)) for f in PROGRAMS]
    for graph in graphs:
        graph.apply_transformations_repeated(GPUMultiTransformMap, validate=False)
    for graph in (graphs := list(map(repairs.adopt, graphs))):
        repairs.repair(graph)  # as shoal.compile would, were each built alone
    with shoal.compile(one_after_another("repaired", graphs), devices=devices) as program:
        assert wrong_of(program, PROGRAMS) == []


@pytest.mark.parametrize("devices", on("~cpu cpu", "cuda cuda"))
def test_programs_that_the_user_expanded_and_split_equal_numpy(devices):
    functions = [f for kind in ("library_operands", "reductions", "means", "rounded_lengths") for f in REPAIRED[kind]]
    functions += [samples.sum_into_a_slice, samples.wide_product_into_a_narrow_array]
    graphs = [named(function, dace.program(function).to_sdfg()) for function in functions]
    for graph in graphs:
        graph.expand_library_nodes()
        graph.apply_transformations_repeated(GPUMultiTransformMap, validate=False)
        repairs.repair(graph)
    with shoal.compile(one_after_another("repaired", graphs), devices=devices) as program:
        assert wrong_of(program, functions) == []


def test_a_variable_that_an_expanded_reduction_starts_is_widened(monkeypatch):
    def widen_a_maximum(c: dace.float32[5], v: dace.float64[2]):
        value = np.max(c)
        value += v[0]
        v[1] = value

    (sdfg := dace.program(widen_a_maximum).to_sdfg()).expand_library_nodes()
    v = np.array([2.0**-40, 0])
    with shoal.compile(sdfg, devices="cpu") as program:
        program(np.arange(5, dtype=np.float32), v)
    assert v[1] == 4 + 2.0**-40
    monkeypatch.setattr(temporaries, "_MOST_CHANGES", 0)
    with pytest.raises(shoal.Error, match="No one type suits all uses of value"):
        repairs.repair(sdfg)


@pytest.mark.parametrize("parse", [lambda program: program, lambda program: program.to_sdfg()], ids=["program", "sdfg"])
def test_augmented_assignments_keep_their_steps_and_broadcast(parse, device, tmp_path):
    @dace.program
    def update(u: dace.float64[9], e: dace.float64[5], a: dace.float64[3, 3]):
        u[::2] += e
        a -= a[0]

    u, a, source = np.zeros(9), np.arange(1.0, 10).reshape(3, 3), parse(update)
    before = source.to_json() if isinstance(source, dace.SDFG) else None
    with shoal.compile(source, devices=device) as program:
        program(u, np.arange(1.0, 6), a)
    assert u.tolist() == [1, 0, 2, 0, 3, 0, 4, 0, 5]
    assert a.tolist() == [[0, 0, 0], [3, 3, 3], [6, 6, 6]]
    assert before is None or source.to_json() == before


@pytest.mark.parametrize("parse", [lambda program: program, lambda program: program.to_sdfg()], ids=["program", "sdfg"])
def test_a_row_that_was_widened_inside_a_map_is_stored_in_its_narrow_array(parse, device):
    @dace.program
    def add_the_index(b: dace.int32[3, 2]):
        for i in dace.map[0:3]:
            b[i, :] = b[i, :] + (b[i, :] + i)

    with shoal.compile(parse(add_the_index), devices=device) as program:
        program(b := np.ones((3, 2), np.int32))
    assert b.tolist() == [[2, 2], [3, 3], [4, 4]]


def test_a_division_by_a_row_rounds_as_numpy_does_without_lifting():
    @dace.program
    def divide(a: dace.float64[N, M], b: dace.float64[N, M], c: dace.int32[N, M], row: dace.int64[M]):
        a //= a[0]
        b %= b[0]
        c //= row

    a = np.array([[2, np.inf, 0.1, -3], [np.inf, -1, 1, 7]])
    given = a, a.copy(), np.int32([[7, -7, 7, 0], [1, 2, 3, 4]]), np.array([-2, 2, 1 << 33, 5])
    with np.errstate(invalid="ignore"):
        divide.f(*(expected := [x.copy() for x in given]))
    without = lambda passes: [step for step in passes if not isinstance(step, StatementPass)]  # noqa: E731
    with shoal.compile(divide, devices="cpu", passes=without) as program:
        program(*given)
    np.testing.assert_equal(list(given), expected)


def test_integers_are_raised_to_a_row_of_powers_exactly():
    @dace.program
    def raise_each_column(a: dace.int64[2, 2], powers: dace.int64[2]):
        a **= powers

    with shoal.compile(raise_each_column, devices="cpu") as program:
        program(a := np.array([[3, 7], [-3, 5]]), np.array([39, 22]))
    assert a.tolist() == [[3**39, 7**22], [-(3**39), 5**22]]


def test_an_unsigned_element_that_became_a_symbol_still_wraps_around(device):
    @dace.program
    def subtract_the_last(c: dace.uint32[3], a: dace.int64[3]):
        a[:] = c - c[2]

    with shoal.compile(subtract_the_last.to_sdfg(), devices=device) as program:
        program(np.arange(3, dtype=np.uint32), a := np.zeros(3, np.int64))
    assert a.tolist() == [2**32 - 2, 2**32 - 1, 0]


@pytest.mark.parametrize("function", REFUSED)
@pytest.mark.parametrize("parse", [lambda program: program, lambda program: program.to_sdfg()], ids=["program", "sdfg"])
def test_what_cannot_be_repaired_is_refused(function, parse):
    with pytest.raises(shoal.Error, match=REFUSED[function]):
        shoal.compile(parse(dace.program(function)), devices="cpu")


@pytest.mark.parametrize("function", SPOILED)
def test_what_simplification_has_removed_is_refused(function):
    with pytest.raises(shoal.Error, match=SPOILED[function]):
        shoal.compile(dace.program(function).to_sdfg(), devices="cpu")


def test_comparisons_that_the_graph_keeps_or_that_the_parser_decides_are_not_refused():
    @dace.program
    def marks(a: dace.float64[N], found: dace.int64[N], theta: dace.compiletime):
        found[:] = (a == 0.5) * 1 + (a != a) * 2 + (a == -np.inf) * 4 + (a == 3 / 2) * 8
        if theta == 0.25:
            found += 100
        if samples.STEP > 2:  # noqa: SIM102
            if a[0] == 0.75:
                found += 1000
        x = a[0] * 3
        if x == 1.5 or N > 100:
            found[0] += 10000
        found[1] += x > 1

    found = np.zeros(4, np.int64)
    with shoal.compile(marks.to_sdfg(theta=0.25), devices="cpu") as program:
        program(np.array([0.5, np.nan, -np.inf, 1.5]), found)
    assert found.tolist() == [10101, 103, 104, 108]


def test_copies_within_an_array_keep_their_directions():
    @dace.program
    def exchange(a: dace.float64[N, M]):
        a[0] = a[1]
        if a[0, 0] > 0:
            a[0] *= 2
        if a[0, 1] > 0:
            a[1] = a[0]

    for function, n, m in ((exchange.f, 4, 3), (samples.shift_and_scale, 6, 8)):
        a = np.arange(float(n * m)).reshape(n, m).copy()
        with mock.patch.multiple(samples, N=n, M=m):
            function(expected := a.copy())
        with shoal.compile(dace.program(function).to_sdfg(), devices="cpu") as program:
            program(a=a)
        np.testing.assert_array_equal(a, expected)


def test_a_condition_compares_single_precision_as_numpy_does():
    @dace.program
    def is_a_tenth(x: dace.float32, found: dace.int64[1]):
        if x == 0.1:
            found[0] = 1

    with shoal.compile(is_a_tenth, devices="cpu") as program:
        program(np.float32(0.1), found := np.zeros(1, np.int64))
    assert found[0] == 1


def divide_until_small(x: dace.float64[2]):
    rest = x[0] + x[1]
    while rest > 1:
        rest /= 4
    x[0] = rest


def floor_until_small(x: dace.float64[2]):
    rest = x[0] - x[1]
    while rest < -1:
        rest //= 2
    x[1] = rest


@pytest.mark.parametrize("parse", [repairs.parse, lambda program: program.to_sdfg()], ids=["shoal", "user"])
@pytest.mark.parametrize(
    ("function", "expected"), [(divide_until_small, [0.5625, 5.25]), (floor_until_small, [3.75, -1])]
)
def test_a_stored_graph_keeps_the_divisions_of_floats(function, expected, parse):
    with shoal.compile(dace.SDFG.from_json(parse(dace.program(function)).to_json()), devices="cpu") as program:
        program(x := np.array([3.75, 5.25]))
    assert x.tolist() == expected


def test_a_stored_graph_keeps_a_square_that_it_divides_by(tmp_path):
    @dace.program
    def average(c: dace.int32[N, N], d: dace.float64[2]):
        d[1] = np.mean(c[:])

    average.to_sdfg().save(path := tmp_path / "average.sdfg")
    for graph, expected in ((dace.SDFG.from_file(str(path)), 18), (read_sdfg(path), 2)):
        with shoal.compile(graph, devices="cpu") as program:
            program(np.full((3, 3), 2, np.int32), d := np.zeros(2))
        assert d[1] == expected, "DaCe alone loses the division, and Shoal's reader keeps it"
    with symbolic_math.adjusted():
        for text in ("x / N**2", "x / (N + 1)**3 + y / (M * N**2)", "x / N * M"):
            formula = dace.symbolic.pystr_to_symbolic(text)
            assert dace.symbolic.pystr_to_symbolic(dace.symbolic.symstr(formula)) == formula


def test_a_stored_graph_that_has_lost_the_division_of_an_integer_is_refused():
    stored = dace.program(samples.average_in_place).to_sdfg().to_json()
    with pytest.raises(shoal.Error, match="`average /= 4` became a floor division"):
        shoal.compile(dace.SDFG.from_json(stored), devices="cpu")


@pytest.mark.parametrize("parse", [lambda p: p, lambda p: p.to_sdfg(simplify=False)], ids=["program", "sdfg"])
def test_means_and_positions_inside_loops_and_branches_equal_numpy(parse, device):
    def step(a: dace.float64[4, 4], k: dace.int64[4]):
        for i in range(3):
            k += np.argmin(a, axis=1) + np.argmax(a, axis=0)
            if a[i, 0] > 0:
                k[0] += np.argmax(a)
            else:
                k[1] = np.argmin(a[i])
            a[:, i] += 5
        while a[0, 0] < 30:
            a[0] += np.mean(a, axis=0)

    found = arguments(step, 4, 4)
    with shoal.compile(parse(dace.program(step)), devices=device) as program:
        program(**found)
    assert differing(step, found, 4, 4) == []


def test_dace_still_breaks_a_loop_with_a_mean():
    @dace.program
    def center(a: dace.float64[4, 4]):
        for _ in range(2):
            a[0] -= np.mean(a, axis=0)

    assert len(center.to_sdfg(simplify=False).source_nodes()) == 2


def test_an_outer_operation_takes_columns_as_vectors():
    @dace.program
    def pairs(points: dace.float64[N, 3], weights: dace.float64[N, N]):
        x = points[:, 0:1]
        return np.add.outer(-x, x) * weights

    points = np.arange(6.0).reshape(2, 3)
    with shoal.compile(pairs, devices="cpu") as program:
        assert program(points, np.full((2, 2), 2.0)).tolist() == [[0, 6], [-6, 0]]


def test_a_lost_step_is_refused_if_the_source_is_gone(monkeypatch):
    sdfg = dace.program(samples.update_with_steps).to_sdfg()
    monkeypatch.setattr(linecache, "getlines", lambda *arguments: [])
    with pytest.raises(shoal.Error, match="source file cannot be read"):
        shoal.compile(sdfg, devices="cpu")


def test_a_lost_step_is_refused_if_simplification_may_have_relied_on_it():
    @dace.program
    def crossing(u: dace.float64[9], e: dace.float64[5]):
        u[::2] += e
        u[8] = 1

    sdfg = crossing.to_sdfg(simplify=False)
    update, store = (state for state in sdfg.states() if state.nodes())
    for edge in store.edges():
        update.add_edge(edge.src, edge.src_conn, edge.dst, edge.dst_conn, edge.data)
    store.remove_nodes_from(store.nodes())
    with pytest.raises(shoal.Error, match=r"`u\[::2\] \+= e` has a step.*target = target \+ value"):
        shoal.compile(sdfg, devices="cpu")


def test_a_fault_of_the_parser_asks_for_types_only_if_one_is_missing():
    @dace.program
    def typed(a: dace.float64[N]):
        a[:] = a[::-1]

    @dace.program
    def untyped(a: dace.float64[N], b):
        a[:] = b

    with pytest.raises(shoal.Error, match="Negative strides") as caught:
        shoal.compile(typed, devices="cpu")
    assert "type" not in str(caught.value).replace("typed", "").replace(__file__, "")
    with pytest.raises(shoal.Error, match="argument b needs a type"):
        shoal.compile(untyped, devices="cpu")


def alone_in_dace(function, folder):
    """Whether DaCe by itself gives NumPy's results for ``function``. It may raise, or crash the process."""
    sdfg = dace.program(function).to_sdfg()
    sdfg.build_folder = folder
    compiled = sdfg.compile()
    for n, m in SIZES:
        found = arguments(function, n, m)
        compiled(**found, **{name: {"N": n, "M": m}[name] for name in sdfg.free_symbols})
        if differing(function, found, n, m):
            return False
    return True


@pytest.mark.slow
def test_dace_still_needs_each_repair(tmp_path):
    """Once this fails, the file that it names can go, or lose the part for that program."""
    is_right = []
    for kind, function in [
        *((kind, f) for kind, found in REPAIRED.items() for f in found),
        *(("", f) for f in REFUSED),
    ]:
        if not (child := os.fork()):
            try:
                faulthandler.disable()
                signal.alarm(120)  # it may hang, too
                os._exit(int(alone_in_dace(function, str(tmp_path / function.__name__))) * 42)
            finally:
                os._exit(1)
        if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 42:
            is_right.append((kind, function.__name__))
    assert is_right == []


def test_dace_still_cannot_sort_typed_numbers_and_is_left_so():
    one, again = (dace.symbolic.TypedConstant(1, dace.int32) for _ in range(2))
    with symbolic_math.adjusted():
        assert one.compare(again) == 0
    with pytest.raises(TypeError, match="typeclass"):
        one.compare(again)


def test_an_index_that_cannot_be_negative_is_not_wrapped():
    @dace.program
    def shift(a: dace.float64[N], b: dace.float64[N], c: dace.float64[N]):
        for i in dace.map[0:N]:
            if i > 0:  # noqa: SIM102
                if a[i] > 0:
                    b[i] = a[i - 1]
            if a[i] > 0:
                c[i] = a[i - 2]

    repairs.repair(sdfg := shift.to_sdfg())
    memlets = {str(edge.data.subset) for edge, _ in sdfg.all_edges_recursive() if isinstance(edge.data, dace.Memlet)}
    assert "i - 1" in memlets and [text for text in memlets if "Mod" in text] == ["Mod(i - 2, N)"]


def test_the_mean_of_a_slice_that_is_empty_twice_over_is_nan():
    @dace.program
    def inner_mean(a: dace.float64[N, N]):
        a[0, 0] = np.mean(a[2:, 1:-1])

    with shoal.compile(inner_mean, devices="cpu") as program:
        for n, expected in ((1, np.nan), (2, np.nan), (4, 1)):
            program(a := np.ones((n, n)))
            np.testing.assert_array_equal(a[0, 0], expected)


def test_the_remainder_by_an_element_that_became_a_symbol_is_zero_for_zero():
    @dace.program
    def remainder(a: dace.int64[3]):
        a[0] = a[1] % a[2]

    with shoal.compile(remainder.to_sdfg(), devices="cpu") as program:
        for divisor, expected in ((0, 0), (2, 1), (-2, -1)):
            program(a := np.array([9, -3, divisor]))
            assert a[0] == expected


def test_a_map_of_fixed_sizes_with_a_divided_index_covers_its_last_point():
    @dace.program
    def halved(a: dace.float64[8, 1], b: dace.float64[8, 1]):
        for i, j in dace.map[0:8:3, 0:1]:
            if b[i // 2, j // 2] > 1:
                a[i, j] = b[i // 2, j]

    with shoal.compile(halved, devices="cpu") as program:
        program(a := np.zeros((8, 1)), np.arange(8.0)[:, None])
    assert a.ravel().tolist() == [0, 0, 0, 0, 0, 0, 3, 0]


def test_an_array_of_one_element_may_index_another():
    @dace.program
    def program(a: dace.float32[1, 1], b: dace.float32[1], at: dace.int64[1]):
        a[:, 0] = a[-1][at] + b[at]

    with shoal.compile(program.to_sdfg(), devices="cpu") as compiled:
        compiled(a := np.float32([[2]]), np.float32([3]), np.array([-1]))
    assert a.tolist() == [[5]]
