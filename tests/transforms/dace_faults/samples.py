"""Programs that DaCe gets wrong, by the file of transforms/dace_faults that repairs them."""

import dace
import numpy as np

N, M = dace.symbol("N"), dace.symbol("M")
Square, Matrix, Row, Integers = dace.float64[N, N], dace.float64[N, M], dace.float64[M], dace.int64[M]
STEP, HALF = 2, 0.5


def update_with_a_step(u: dace.float64[9], e: dace.float64[5]):
    u[::2] += e


def update_with_steps(a: Matrix, b: Matrix):
    a[1::STEP, ::3] *= b[:-1:2, ::3]


def update_of_a_row_with_a_step(a: Matrix, v: Row):
    row = a[1]
    row[1::2] -= v[1::2]


def broadcast_with_a_step(a: Matrix, v: Row):
    a[:, 1::2] = v[:-1:2]


def subtract_the_first_row(a: dace.float64[3, 3]):
    a -= a[0]


def subtract_a_vector(a: Matrix, v: Row):
    a -= v


def update_by_a_row_of_another_type(a: dace.int16[N, M], b: dace.int16[N, M], u: dace.uint32[M]):
    u[:] = u * 20000 + 7
    a[0] = -5
    a[:-1] //= u
    b %= u + u
    b -= a[0]


def scale_the_rows(a: Square, v: dace.float64[N]):
    a *= v[:, None]


def subtract_the_first_column(a: Square):
    a -= a[:, 0:1]


def update_that_overlaps(v: Row):
    shifted = v[:-1]
    inner = shifted[:]
    v[1:] += inner


def empty_inside(a: Matrix, b: Matrix):
    twice = a[2:-2] * 2
    b[2:-2, 2:-2] = a[2:-2, 2:-2]
    b[2:-2] += twice + twice


def sum_into_a_slice(a: Matrix, b: dace.float64[N, M, N]):
    a[:, 1:] = np.sum(b[:, 1:], axis=2)


def flip_a_slice(a: Matrix, b: Matrix):
    b[0, 1:] = np.flip(a[1, 1:]) + 1


def negative_indices(v: Row, at: Integers, w: Row):
    w[:] = v[at % M - M]


def remainders(x: Integers, v: Row):
    x %= 4
    v %= -2


def divisions(x: Integers, v: Row):
    x[:] = x // (x - x)
    v[:] = (v * 2) // 0.1


def large_powers(x: Integers):
    x[:] = (x + 1001) ** 6 % 1000


def maximum_of_nan(v: Row):
    v[:] = np.maximum((v - v) / (v - v), 0)


def round_halves(v: Row):
    v[:] = np.rint(v)


def extremes(v: Row, w: Row):
    w[0] = np.max(-1 / (v - v))
    v[1] = (v[0] - v[0]) / (v[0] - v[0])
    w[1] = np.min(v)


def all_and_any(v: Row, x: Integers):
    x[0] = np.all(v < 100)
    x[1] = np.any(v * 0 + 0.25)


def first_of_equals(v: Row, x: Integers):
    x[0] = np.argmax(-1 / (v - v))


def first_in_each_row(a: Matrix, first: dace.int64[N]):
    first[:] = np.argmin(a * 0 / (a - 1), axis=1)


def count_and_average(x: Integers, v: Row):
    v[0] = np.sum(x > -100)
    v[1] = np.mean(x[::2] * 0 + np.arange(M)[::2] % 4 // 2)


def count_in_a_map(a: Matrix, counts: dace.int64[N]):
    for i in dace.map[0:N]:
        counts[i] = np.sum(a[i] > -2) + 1


def signs(x: Integers, v: Row):
    v[:] = (x < 0) * x
    x[:] = ~(x < 0)


def invert_reductions(k: dace.int64[N, M], x: Integers, v: Row):
    x[:] = ~np.all(k, axis=0)
    v[:] = ~np.any(k, axis=0)
    k[0, :] = ~np.sum(k > 0, axis=0)


def single_elements(x: Integers, u: dace.uint32[M]):
    x[0] = np.sum(x > -100) + np.sum(x > -100)
    x[1] = ~(x[0] > 0)
    x[0] //= x[1]
    u[0] = -x[0] - 1 < u[1]


def accumulate_from_zero(v: Row):
    total = 0
    for k in range(M):
        total += v[k] / 4
    v[0] = total


def mixed_product(a: dace.uint32[N, M], b: dace.int8[M, N], c: dace.int64[N, N]):
    c[:] = (a @ b) // 2


def product_into_a_slice(a: Matrix, b: dace.float64[M, M], c: Matrix):
    c[::2] = a[::2] @ b


def transpose_into_a_slice(a: Matrix, b: dace.float64[M, N]):
    b[:, ::2] = np.transpose(a[::2])


def sum_every_third(a: Matrix, v: Row):
    v[1::3] = np.sum(a[:, :-1:3], axis=0) + 1


def halve_an_integer(v: Row):
    half = 3
    half /= 2
    v[:] += half


def average_in_place(v: Row, k: Integers):
    average = 0
    for i in range(M):
        average += k[i] + i
    average /= 4
    v[0] = average


def invert_an_integer(v: Row):
    inverse = 2
    inverse **= -1
    v[:] += inverse


def branch_on_a_fraction(v: Row):
    v[0] = 0.5
    half = v[0] + v[1] - v[1]
    if half == 0.5:
        v[1] = 100


def compare_with_a_fraction_in_a_map(a: Matrix):
    for i, j in dace.map[0:N, 0:M]:
        if a[i, j] % 1 != HALF:
            a[i, j] = 100


def keep_a_comparison_in_a_branch(v: Row, found: dace.bool_[2]):
    v[0] = 0.5
    if v[1] < 100:
        found[0] = v[0] * v[0] == 0.25
        found[1] = v[0] + v[0] == 1.5


def branch_on_nan(v: Row):
    nothing = (v[0] - v[0]) / (v[1] - v[1])
    if nothing != nothing:
        v[0] = 100


def branch_on_infinity(v: Row):
    endless = (v[0] + 100) / (v[1] - v[1])
    if endless == np.inf:
        v[0] = 100


def compare_a_product_or_a_size(v: Row):
    if v[0] * v[1] == 0.5 or M > 4:
        v[0] = 100


def compare_a_new_value_or_a_size(v: Row):
    x = np.max(v)
    v[1:] = x
    x = np.max(v * 0 + 0.5)
    if x == 0.5 or M > 100:
        v[0] = 100


def compare_under_a_constant_condition(v: Row):
    if STEP > 1:  # noqa: SIM102
        if np.max(v * 0 + 0.5) == 0.5:
            v[0] = 100


def update_by_a_comparison(v: Row):
    v[1] = 0.5
    v[0] += v[1] == 0.5


def shift_and_scale(a: Matrix):
    a[: N - 1, : M - 2] = a[1:, : M - 2]
    a[:, :] *= a[N // 2, 0:]


def shift_both_ways_and_scale(a: Matrix):
    a[1:] = a[: N - 1]
    a[0] = 1
    a[: N - 1] = a[1:]
    a[:, :] *= a[N // 2, 0:]


def add_a_row_of_positions(a: Matrix):
    a[1:] += np.argmax(a * 2, axis=0)


def branch_on_a_method(v: Row):
    if v.max() > -100:
        v[0] = 100


def add_a_computed_row(a: Matrix, v: Row):
    a[1:] += v * 2


def subtract_the_sums(a: Matrix):
    a -= np.sum(a, axis=0)


def add_a_row_to_a_square(a: Square, b: Square):
    a += b[0] * 2


def scale_by_a_row_with_an_axis(a: Matrix, v: Row):
    a[1:] *= v[None, :] + 1


def step_past_the_end(a: dace.float64[2, 7], b: dace.float64[3, 7]):
    b[:1] = a[::2]
    b[1::2, 2:4] = a[1:, :2]


def negate_unsigned(v: Row, counts: dace.uint32[M]):
    v[:] = -counts
    v[:] = v + -counts


def products_with_one_element(a: Matrix, v: Row, one: dace.float64[1], column: dace.float64[M, 1]):
    a[0, 0] = one @ one
    v[:] = column @ one
    one[:] = one @ np.full((1, 1), 3.0)


def write_before_the_start(a: Matrix, b: Matrix):
    for i, j in dace.map[0:N, 0:M]:
        if a[i, j] > -9:
            b[i - 1, j] = a[i, j - 2]


def add_rows_before_the_start(a: Matrix, v: Row):
    for i in range(2):
        if v[i] > -9:
            a[i - 2, :] += v
            v[:] = a[i - 1]


def one_element_with_a_step(d: dace.float64[4, 7], e: dace.float64[2, 1]):
    d[::2, 2:3] = np.minimum(d[::2, 0:2:2], d[::2, -5:-4:2])
    e[:] = d[::2, 4:5:3] + d[1::2, 1:2:3]


def widen_a_variable_in_place(c: dace.float32[M], v: Row):
    value = c[0] / 4
    value -= v[0] + 2.0**-40
    v[1] = value


def wide_product_into_a_narrow_array(b: dace.float32[N, M], c: dace.float32[M, M]):
    b[:, 0:] = b[:, 0:] // 2 @ c[:, :]


def read_integers_before_the_start(k: Integers, at: Integers, found: Integers):
    for i in dace.map[0:M]:
        if at[i] >= 0:
            found[at[i]] = max(k[i - 1], k[0])


def read_before_the_start_unless_equal(a: Matrix, c: Matrix, d: dace.int32[N, M]):
    for i, j in dace.map[1:N, 0:M]:
        if d[i, j] != -1.5:
            a[i, j] += c[i - 1, j - 1]


REPAIRED = {
    "broadcasts": [
        *(add_a_computed_row, subtract_the_sums, add_a_row_to_a_square, scale_by_a_row_with_an_axis),
        add_a_row_of_positions,
    ],
    "strides": [update_with_a_step, update_with_steps, update_of_a_row_with_a_step, broadcast_with_a_step],
    "copies": [
        *(subtract_the_first_row, subtract_a_vector, scale_the_rows, subtract_the_first_column, step_past_the_end),
        update_by_a_row_of_another_type,
    ],
    "comparisons": [
        *(branch_on_a_fraction, compare_with_a_fraction_in_a_map, keep_a_comparison_in_a_branch),
        *(branch_on_nan, branch_on_infinity, compare_a_product_or_a_size, compare_a_new_value_or_a_size),
        *(compare_under_a_constant_condition, update_by_a_comparison),
    ],
    "reversed_copies": [shift_and_scale, shift_both_ways_and_scale],
    "overlaps": [update_that_overlaps],
    "empty_slices": [empty_inside],
    "slice_views": [sum_into_a_slice, flip_a_slice, wide_product_into_a_narrow_array],
    "single_elements": [one_element_with_a_step],
    "indices": [negative_indices],
    "guarded_indices": [
        *(write_before_the_start, add_rows_before_the_start, read_before_the_start_unless_equal),
        read_integers_before_the_start,
    ],
    "operators": [remainders, single_elements, invert_reductions],
    "arithmetic": [divisions, maximum_of_nan, round_halves],
    "reductions": [extremes, all_and_any],
    "positions": [first_of_equals, first_in_each_row],
    "promotion": [
        *(large_powers, count_in_a_map, signs, accumulate_from_zero, negate_unsigned, widen_a_variable_in_place),
    ],
    "rounded_lengths": [sum_every_third],
    "conditions": [branch_on_a_method],
    "fractions": [halve_an_integer, average_in_place, invert_an_integer],
    "means": [count_and_average],
    "unit_products": [products_with_one_element],
    "library_operands": [mixed_product, product_into_a_slice, transpose_into_a_slice],
}
#: Those that simplification spoils beyond repair, each with what its refusal says.
SPOILED = {
    scale_by_a_row_with_an_axis: "lost a part of its target",
    flip_a_slice: r"`np.flip\(a\[1, 1:\]\)` was removed",
    shift_both_ways_and_scale: "cannot be told from its opposite",
    branch_on_a_method: r"Write np.max\(a\)",
    read_before_the_start_unless_equal: "was decided by DaCe",
    **dict.fromkeys(REPAIRED["comparisons"], r"line \d+: `.*[=!]=.*` was decided by DaCe's simplification"),
}


def fill_backwards(v: Row):
    v[::-1] = 1


def fill_nothing(v: Row):
    v[:0] = 1


def broadcast_a_column(a: Square):
    a[:] = a - a[:, 0:1]


def keep_the_old_value(v: Row):
    value = v[0] * 2
    old = value
    value = value + 1
    v[1] = value - old


def permute_in_place(v: Row, at: Integers):
    v[at] = v


@dace.program
def double(part):
    part *= 2


def change_one_element_in_a_subroutine(a: Matrix):
    a += 1
    double(a[1, 1:2])


def change_a_row_of_one_element(a: dace.float64[6, 1]):
    row = a[2]
    row += 3


def change_the_array_under_a_row_of_one_element(a: dace.float64[6, 1]):
    rest = a[1:]
    row = rest[1]
    a[2] = 7
    a[3] = row + 1


def write_a_result_to_a_row_of_one_element(a: dace.float64[6, 1]):
    row = a[2]
    np.add(row, 1, out=row)


def unpack_under_a_row_of_one_element(a: dace.float64[6, 1]):
    row = a[2]
    a[2, 0], a[0, 0] = 7.0, 8.0
    a[4] = row + 1


def pass_on_a_row_of_one_element(a: dace.float64[6, 1]):
    a += 1
    double(a[2])


def index_by_one_element(a: dace.float64[3, 3], at: dace.int64[1]):
    a[:1, 0] = a[-1][at]


def mask_one_element(a: dace.int64[1], b: dace.int64[1, 7]):
    a[b[:, -1] > 5] = 3


#: Each with what its refusal says.
REFUSED = {
    mask_one_element: "mask of one element",
    index_by_one_element: "index array at has one element",
    change_one_element_in_a_subroutine: "slice of length 1",
    change_a_row_of_one_element: "slice of length 1",
    change_the_array_under_a_row_of_one_element: "slice of length 1",
    write_a_result_to_a_row_of_one_element: "slice of length 1",
    unpack_under_a_row_of_one_element: "slice of length 1",
    pass_on_a_row_of_one_element: "slice of length 1",
    fill_backwards: r"line \d+: `v\[::-1\]` has a negative step",
    fill_nothing: "stops at 0",
    broadcast_a_column: "slice of length 1",
    keep_the_old_value: r"Write `old = value \* 1`",
    permute_in_place: "Assign a copy",
}


def arguments(function, n, m):
    random, found = np.random.default_rng([n, m]), {}
    for name, desc in function.__annotations__.items():
        shape = [{N: n, M: m}.get(extent, extent) for extent in desc.shape]
        values = random.integers(0 if desc.dtype == dace.uint32 else -9, 10, shape)
        found[name] = (values / 2 if desc.dtype == dace.float64 else values).astype(desc.dtype.type)
    return found | ({"at": np.roll(np.arange(m), 1)} if "at" in found else {})


def in_python(function, n, m):
    values = arguments(function, n, m)
    with np.errstate(all="ignore"):
        type(function)(function.__code__, globals() | {"N": n, "M": m, "double": double.f})(**values)
    return values
