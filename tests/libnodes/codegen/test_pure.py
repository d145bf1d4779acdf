"""Generated loops and kernels, over the shapes that decide how they are shared out."""

import itertools
from functools import partial

import numpy as np

import shoal
from libnodes import Compute
from tests.libnodes.cases import Cases
from tests.models import assert_close, onnx_runtime, parse, randoms


def test_drawn_elementwise_operators_and_reductions_match_numpy(device):
    cases = Cases(seed=0)
    for _ in range(50):
        cases.begin("float32", "float16", "float64")
        shape = cases.pick([1], [1003], [7, 8], [3, 5, 7], [2, 40, 24], [130, 3, 16], [2, 9000], [5000, 4])
        y = cases.random(shape)
        for _ in range(cases.pick(1, 2)):
            other = cases.random([cases.pick(n, n, 1) for n in y[1].shape][cases.rng.integers(y[1].ndim) :])
            order, axis = cases.rng.permutation(y[1].ndim).tolist(), int(cases.rng.integers(y[1].ndim))
            op_type, function, inputs, attributes = cases.pick(
                ("Add", np.add, [y, other], {}),
                ("Max", np.maximum, [y, other], {}),
                ("PRelu", lambda x, slope: np.where(x < 0, x * slope, x), [y, other], {}),
                ("Transpose", partial(np.transpose, axes=order), [y], {"perm": order}),
                ("Concat", lambda *parts, axis=axis: np.concatenate(parts, axis), [y, y], {"axis": axis}),
            )
            y = cases.apply(op_type, function, *inputs, **attributes)
        if cases.pick(False, True, True):
            axes = sorted(set(cases.integers(0, y[1].ndim - 1, 2)))
            op_type, fold = cases.pick(("ReduceSum", np.sum), ("ReduceMax", np.max), ("ReduceMean", np.mean))
            cases.weights[name := f"axes{len(cases.nodes)}"] = np.array(axes)
            y = cases.apply(op_type, lambda x, a, fold=fold: fold(x, a, keepdims=True), y, (name, tuple(axes)))
        cases.expect(y, f"{shape} {[node.op_type for node in cases.nodes[-3:]]}")
    cases.check(Compute, device, "pure")


def test_open_sizes_that_do_not_fill_a_vector_or_a_warp(device):
    graph = """(float[m, n] x, float[n] row, int64[m] picks)
        => (float[m, n] y, float[m] sums, float total, float[m] z, float[n] columns) {
        y = Mul(x, row)
        sums = ReduceSum <keepdims = 0> (x, last)
        total = ReduceMax <keepdims = 0> (x)
        columns = ReduceSum <keepdims = 0> (x, first)
        z = Gather(row, picks)
    }"""
    with shoal.compile(parse(graph, first=[0], last=[1]), devices=device) as program:
        for m, n in [(1, 1), (3, 5), (4, 8), (33, 1025), (2, 0)]:
            given = randoms(n, x=(m, n), row=n) | {"picks": np.arange(m if n else 0) % max(n, 1)}
            x = given["x"] = given["x"][: len(given["picks"])]
            results = program.run(given)
            np.testing.assert_array_equal(results["y"], x * given["row"])
            np.testing.assert_array_equal(results["z"], given["row"][given["picks"]])
            assert_close(results["sums"], x.sum(1, np.float64))
            assert_close(results["columns"], x.sum(0, np.float64))
            assert results["total"] == x.max(initial=-np.inf)


def test_operands_that_lie_across_the_result_are_read_in_squares(device):
    graph = """(float[m, n] x, float16[n, m] h, float[n, m] y, float[2, m, n] cube) => (sum, turned, joined, cut) {
        t = Transpose(x)
        wide = Cast <to = 1> (h)
        part = Mul(t, wide)
        sum = Add(part, y)
        turned = Transpose(cube)
        back = Transpose(h)
        cut = Relu(back)
        joined = Concat <axis = 1> (back, back)
    }"""
    with shoal.compile(parse(graph), devices=device) as program:
        for m, n in [(1, 1), (0, 5), (3, 200), (64, 128), (129, 65)]:
            given = randoms(n, x=(m, n), y=(n, m), cube=(2, m, n)) | randoms(m, np.float16, h=(n, m))
            results = program.run(given)
            assert_close(results["sum"], given["x"].T * given["h"] + given["y"])
            np.testing.assert_array_equal(results["cut"], np.maximum(given["h"].T, 0))
            np.testing.assert_array_equal(results["turned"], given["cube"].T)
            np.testing.assert_array_equal(results["joined"], np.hstack([given["h"].T] * 2))


def test_indices_that_wrap_around_many_times(device):
    graph = """(float[m, n] x, float[m, 9] z) => (wide, rows, sum) {
        wide = Tile(x, times)
        t = Transpose(x)
        rows = Flatten <axis = 0> (t)
        a = Tile(x, nine)
        n = Shape <start = 1> (x)
        counts = Concat <axis = 0> (one, n)
        b = Tile(z, counts)
        sum = Add(a, b)
    }"""
    with shoal.compile(parse(graph, times=[2, 5], nine=[1, 9], one=[1]), devices=device) as program:
        for m, n in [(1, 1), (2, 0), (3, 7), (50, 101), (1, 3000)]:
            x, z = (given := randoms(n, x=(m, n), z=(m, 9))).values()
            results = program.run(given)
            np.testing.assert_array_equal(results["wide"], np.tile(x, (2, 5)))
            np.testing.assert_array_equal(results["rows"], x.T.reshape(1, -1))
            np.testing.assert_array_equal(results["sum"], np.tile(x, 9) + np.tile(z, n))


def test_columns_are_reduced_side_by_side(device):
    cases = Cases(seed=1)
    for shape in ([9, 16], [3, 7, 17], [2, 5000, 40], [2, 3, 4, 100]):
        for op_type, fold in {"ReduceSum": np.sum, "ReduceMin": np.min, "ReduceL2": np.linalg.norm}.items():
            cases.begin("float32", "float32", "float16", "bfloat16", "float64")
            cases.weights[name := f"axes{len(cases.nodes)}"] = np.array([-2])
            y = cases.apply(op_type, lambda x, _, f=fold: f(x, axis=-2), cases.random(shape), (name, -2), keepdims=0)
            cases.expect(cases.apply("Mul", np.multiply, y, cases.random(shape[-1:])), f"{op_type} {shape}")
    cases.check(Compute, device, "pure")


def test_a_few_columns_of_any_length_match_numpy(device):
    """On a GPU, a block shares each eight of them."""
    cases = [("double", 8, "Sum"), ("float", 24, "Sum"), ("int64", 4096, "Sum"), ("float", 2048, "Max")]
    inputs = ", ".join(f"{kind}[m, 3, {n}] x{at}" for at, (kind, n, _) in enumerate(cases))
    nodes = " ".join(f"y{at} = Reduce{op}<keepdims = 0>(x{at}, rows)" for at, (_, _, op) in enumerate(cases))
    with shoal.compile(parse(f"({inputs}) => (y0, y1, y2, y3) {{ {nodes} }}", rows=[0, 1]), devices=device) as program:
        for m in (1, 43, 700):
            rng = np.random.default_rng(m)
            given = {
                name: rng.integers(-99, 99, (m, 3, x.shape[2])).astype(x.dtype) for name, x in program.inputs.items()
            }
            for found, x, (_, _, op) in zip(program.run(given).values(), given.values(), cases, strict=True):
                np.testing.assert_array_equal(found, getattr(x, op.lower())((0, 1)))


def test_columns_of_halves_in_each_image_match_numpy(device):
    """On a GPU, a block shares each 64 of them."""
    graph = """(float16[n, 70, 128] x, float16[n, 200, 64] y) => (sums, largest) {
        sums = ReduceSum(x, rows)  largest = ReduceMax(y, rows) }"""
    with shoal.compile(parse(graph, rows=[1]), devices=device) as program:
        for n in (1, 3):
            found = program.run(given := randoms(n, np.float16, x=(n, 70, 128), y=(n, 200, 64)))
            assert_close(found["sums"], given["x"].sum(1, np.float64, keepdims=True), 1e-3)
            np.testing.assert_array_equal(found["largest"], given["y"].max(1, keepdims=True))


def test_joined_and_padded_rows_of_any_length_match_numpy(device):
    """Short rows are unrolled, and GCC before 14 would then vectorize the loop around them wrongly."""
    cases = Cases(seed=1)
    for length, axis in itertools.product((1, 2, 4, 7, 8, 33), range(3)):
        parts = [cases.random([n + 1 if dim == axis else e for dim, e in enumerate((6, 5, length))]) for n in range(3)]
        y = cases.apply("Concat", lambda *parts, axis=axis: np.concatenate(parts, axis), *parts, parts[0], axis=axis)
        cases.expect(y, f"joined along {axis}, with rows of {length}")
        cases.weights[name := f"pads{len(cases.nodes)}"] = pads = np.array(cases.integers(0, 3, 6))
        padded = cases.apply("Pad", np.pad, parts[2], (name, pads.reshape(2, 3).T))
        cases.expect(padded, f"padded by {pads}, with rows of {length}")
    cases.check(Compute, device, "pure")


def test_narrow_rows_with_a_factor_for_each_column_match_numpy(device):
    """A CPU runs several of them as one, in blocks that end anywhere."""
    cases = Cases(seed=1)
    for shape in ([700, 3], [5, 24], [3, 130, 24], [90, 100], [2, 3, 4, 17], [11, 144]):
        for op_type, function in {"Mul": np.multiply, "PRelu": lambda x, slope: np.where(x < 0, x * slope, x)}.items():
            cases.begin("float32", "float32", "float16", "float64")
            y = cases.apply(op_type, function, cases.random(shape), cases.random(shape[-1:]))
            other = cases.random(cases.pick(shape, shape[-1:], [*shape[:-1], 1]))
            cases.expect(cases.apply("Add", np.add, y, other), f"{op_type} {shape}")
    cases.check(Compute, device, "pure")


def test_sums_of_four_neighbours_for_each_of_them_match_numpy():
    """Their indices are constant vectors, with which GCC 12 to 15 lose the mask of a gather instruction."""
    weights = randoms(0, w=(48, 1, 2), scale=(48,), bias=(48,))
    model = parse(
        """(float[n, 48, 7] x) => (y) {
        c = Conv<group = 48>(x, w)
        y = GroupNormalization<num_groups = 12>(c, scale, bias)
    }""",
        **weights,
    )
    given = randoms(1, x=(2, 48, 7))
    with shoal.compile(model, devices="cpu") as program:
        assert_close(program.run(given)["y"], onnx_runtime(model, given)["y"])


def test_the_rotation_of_a_single_head_matches_numpy(device):
    """Which half a column takes is a constant of 32 bytes, which GCC 12.2 miscopies with AVX-512."""
    model = parse("""(float[b, s, 1, 32] x, float[1, s, 32] sines) => (y) {
        head = Transpose<perm = [0, 2, 1, 3]>(x)
        left, right = Split<axis = 3, num_outputs = 2>(head)
        negated = Neg(right)
        turned = Concat<axis = 3>(negated, left)
        y = Mul(turned, sines)
    }""")
    given = randoms(0, x=(2, 11, 1, 32), sines=(1, 11, 32))
    left, right = np.split(given["x"].swapaxes(1, 2), 2, 3)
    with shoal.compile(model, devices=device) as program:
        assert_close(program.run(given)["y"], np.concatenate([-right, left], 3) * given["sines"])
