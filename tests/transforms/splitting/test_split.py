"""Programs without a multi-device map equal NumPy on several ranks, and send what their algorithms need."""

import json

import dace
import numpy as np
import pytest
from dace.transformation.passes import PatternMatchAndApplyRepeated

import shoal
import transforms
from libnodes import Gemm
from tests.ranks import on, one_after_another

N = dace.symbol("N")
SIZE, STEPS = 48, 5
ROW = SIZE * 8
Grid, Vector = dace.float64[N, N], dace.float64[N]


def jacobi(u: Grid):
    for _ in range(STEPS):
        u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4
        u[0, :] = u[1, :]
        u[:, -1] = u[:, -2]


def rolled(u: Grid):
    for _ in range(STEPS):
        u[:] = (np.roll(u, 1, axis=0) + np.roll(u, -1, axis=0) + np.roll(u, 1, axis=1)) / 3


def upwind(u: Grid, v: Grid):
    for _ in range(STEPS):
        u[:] = np.where(v > 1, np.roll(u, 1, axis=0), np.roll(u, -1, axis=1))


def variation(u: Grid):
    for _ in range(STEPS):
        u /= 1 + np.sum((u - np.roll(u, 1, axis=0)) ** 2)


def periodic(u: Grid, v: Grid):
    for _ in range(STEPS):
        for i in range(u.shape[0]):
            for j in range(u.shape[0]):
                v[i, j] = u[(i + 1) % u.shape[0], j] + u[i, (j + 1) % u.shape[0]]
        u[:] = v / 2


def ghosts(u: Grid):
    for _ in range(STEPS):
        u[0, :] = u[-2, :]
        u[-1, :] = u[1, :]
        u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, 2:]) / 3


def colours(u: Grid):
    for _ in range(STEPS):
        u[1:-1:2, 1:-1] = (u[:-2:2, 1:-1] + u[2::2, 1:-1] + u[1:-1:2, 2:]) / 3
        u[2:-1:2, 1:-1] = (u[1:-2:2, 1:-1] + u[3::2, 1:-1] + u[2:-1:2, 2:]) / 3


def watched(u: Grid):
    for _ in range(STEPS):
        u *= 1.5
        if u[u.shape[0] // 2, u.shape[0] // 2] > 3:
            break


def power(u: Grid, x: Vector):
    for _ in range(STEPS):
        y = u @ x
        x[:] = y / np.sqrt(np.dot(y, y))


def columns(u: Grid):
    for i in range(1, u.shape[0]):
        u[i] = u[i] + u[i - 1] / 2


def totals(u: Grid, x: Vector):
    u[:] = u / np.sum(u) - np.max(u)
    x[:] = np.min(u, axis=1)


def product(u: Grid, v: Grid, w: Grid):
    w[:] = u @ v


#: The most bytes that a rank needs to send, of three, and the dimension of ``u`` that is split.
NEEDS = {
    jacobi: (STEPS * 2 * ROW, 0),
    rolled: (STEPS * 3 * ROW, 0),  # a row that wraps around goes to the one rank that reads it
    upwind: (STEPS * 2 * ROW, 0),
    variation: (STEPS * (2 * ROW + 16), 0),
    periodic: (STEPS * 2 * ROW, 0),
    ghosts: (STEPS * 3 * ROW, 0),
    colours: (STEPS * 2 * ROW, 0),
    watched: (STEPS * 2 * 16, 0),
    power: (STEPS * 2 * (ROW // 3 + 8), 0),
    columns: (0, 1),
    totals: (2 * 2 * 8, 0),
    product: (0, 0),
}


def arguments_of(function, size):
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return {name: np.random.default_rng(ord(name)).random((size,) * (1 + (name != "x"))) + 0.5 for name in names}


@pytest.fixture(scope="module", params=on("cpu cpu cpu", "cuda cuda cuda"))
def devices(request):
    return request.param


@pytest.fixture(scope="module")
def together(devices):
    graphs = [dace.program(function).to_sdfg(simplify=False) for function in NEEDS]
    for graph, function in zip(graphs, NEEDS, strict=True):
        graph.name = function.__name__
    with shoal.compile(one_after_another("split", graphs), devices=devices, timeout=60) as program:
        yield program


def run(program, size):
    given = {function: arguments_of(function, size) for function in NEEDS}
    program(**{f"{f.__name__}_{name}": array for f, arrays in given.items() for name, array in arrays.items()})
    return given


def test_they_equal_numpy_and_send_only_what_they_must(together, devices):
    for size in (2, 3, 4, 7, SIZE):
        for function, found in run(together, size).items():
            function(**(expected := arguments_of(function, size)))
            for name, array in found.items():
                np.testing.assert_allclose(array, expected[name], 1e-12, err_msg=f"{function.__name__} at {size}")
    plan = together.plan
    assert plan.sizes == {"N": SIZE} and plan.whole_share < 0.01
    assert [sum(row) for row in zip(*(a.bytes_sent for a in plan.arrays.values()), strict=True)] == together.bytes_sent
    assert sum(most for most, _ in NEEDS.values()) >= max(together.bytes_sent) > 0
    for function, (most, dim) in NEEDS.items():
        if function is columns and "cuda" in devices:  # a part of one row is too little work for a GPU
            continue
        u = plan.arrays[f"{function.__name__}_u"]
        assert (u.dim, max(u.bytes_sent) <= most) == (dim, True), function.__name__
        assert max(u.bytes_held) <= (SIZE // 3 + 4) * ROW, function.__name__
    assert any(isinstance(node, Gemm) for node, _ in together.sdfg.all_nodes_recursive())


@pytest.mark.slow
@pytest.mark.parametrize("function", NEEDS, ids=lambda function: function.__name__)
def test_each_alone_sends_no_more_than_its_bound(function):
    with shoal.compile(dace.program(function), devices=["cpu"] * 3) as program:
        program(**arguments_of(function, SIZE))
        assert max(program.bytes_sent) <= NEEDS[function][0]


@dace.program
def recurrence(x: Vector):
    for i in range(1, N):
        x[i] = x[i] + x[i - 1] / 2


def test_a_sequential_program_runs_whole_with_a_warning_and_its_plan_says_why(tmp_path):
    warning = "100% of the work is not split over the 2 devices. The largest part is x, as each step of its loop"
    with pytest.warns(UserWarning, match=warning), shoal.compile(recurrence, devices=["cpu"] * 2) as program:
        assert "before any call" in str(program.plan)
        program(x := np.ones(4))
        assert x.tolist() == [1, 1.5, 1.75, 1.875] and program.bytes_sent == [0, 0]
        assert "Whole, as each step of its loop is too small: x" in str(program.plan)
        assert program.plan.arrays["x"].bytes_held == [32, 32]
        loops = [r for r in program.sdfg.all_control_flow_regions() if isinstance(r, dace.sdfg.state.LoopRegion)]
        inside = [node for loop in loops for node, _ in loop.all_nodes_recursive()]
        assert inside and not any(type(node).__name__ == "Synchronize" for node in inside)
        program.save(tmp_path / "saved")
    with pytest.warns(UserWarning, match=warning), shoal.load(tmp_path / "saved") as loaded:
        assert loaded.plan.whole.keys() == {"x"}


@pytest.mark.slow
def test_a_small_program_runs_whole_and_one_device_has_no_plan():
    @dace.program
    def small(x: dace.float64[10, 10]):
        x *= 2

    with pytest.warns(UserWarning, match="as it is too small"), shoal.compile(small, devices=["cpu"] * 2) as program:
        assert not program.plan.split
    with shoal.compile(small, devices="cpu") as program:
        assert program.plan is None


@pytest.mark.slow
def test_a_map_that_is_no_statement_is_tiled():
    @dace.program
    def counted(at: dace.int64[N], counts: dace.int64[4]):
        for i in dace.map[0:N]:
            counts[at[i]] += 1

    at, counts = np.arange(11) % 4, np.zeros(4, np.int64)
    with shoal.compile(counted, devices=["cpu"] * 3) as program:
        program(at, counts)
        assert program.plan.split and program.plan.whole_share < 0.01
    assert counts.tolist() == [3, 3, 3, 2]


@pytest.mark.slow
def test_a_pass_before_the_lowering_may_split_the_program_its_own_way():
    def split(passes):
        at = next(n for n, step in enumerate(passes) if isinstance(step, transforms.LowerMultidevice))
        return [*passes[:at], PatternMatchAndApplyRepeated(transforms.GPUMultiTransformMap()), *passes[at:]]

    @dace.program
    def doubled(u: Grid):
        u *= 2

    with shoal.compile(doubled, devices=["cpu"] * 2, passes=split) as program:
        program(u := np.ones((3, 3)))
        assert (u == 2).all() and program.plan.split and program.plan.arrays["u"].dim is None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:About")
def test_a_size_may_have_an_open_exponent():
    base, exponent = dace.symbol("base"), dace.symbol("exponent")

    @dace.program
    def stages(x: dace.float64[base**exponent]):
        for n in range(exponent):
            x[: base**n] += 1

    with shoal.compile(stages, devices=["cpu"] * 2) as program:
        assert program.plan.ranks == 2
        program(x := np.zeros(8), base=2, exponent=3)
    assert x.tolist() == [3, 2, 1, 1, 0, 0, 0, 0]


def recipe(folder, split):
    (path := folder / "recipe.json").write_text(json.dumps({"version": 1, "split": split}))
    return path


@pytest.mark.slow
def test_a_recipe_fixes_a_dimension(tmp_path):
    with shoal.compile(dace.program(jacobi), devices=["cpu"] * 2, recipe=recipe(tmp_path, {"u": -1})) as program:
        program(**(found := arguments_of(jacobi, 9)))
        assert program.plan.arrays["u"].dim == 1
    jacobi(**(expected := arguments_of(jacobi, 9)))
    np.testing.assert_allclose(found["u"], expected["u"], 1e-12)


@pytest.mark.parametrize(
    ("split", "message"),
    [({"v": 0}, "'v' is no array that can be split. Use one of: .*u"), ({"u": 2}, "from 0 to 1"), ({"u": "0"}, "'0'")],
)
def test_a_wrong_dimension_is_named(split, message, tmp_path):
    with pytest.raises(shoal.Error, match=message):
        shoal.compile(dace.program(rolled), devices=["cpu"] * 2, recipe=recipe(tmp_path, split))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:About")
def test_a_roll_may_leave_one_row_that_does_not_wrap(tmp_path):
    def shifted(u: dace.float64[6, 6], v: dace.float64[6, 6]):
        u[:] = np.roll(v, 1, axis=0)

    with shoal.compile(
        dace.program(shifted), devices=["cpu"] * 2, recipe=recipe(tmp_path, {"u": 0, "v": 0})
    ) as program:
        program(u := np.zeros((6, 6)), v := np.arange(36.0).reshape(6, 6))
    np.testing.assert_array_equal(u, np.roll(v, 1, axis=0))
