"""Programs whose statements may be fused or run at once, and others that look as if they might."""

import dace
import numpy as np

N, M = dace.symbol("N"), dace.symbol("M", dace.int64)
Matrix, Square, Vector = dace.float64[N, M], dace.float64[N, N], dace.float64[N]


def stencil(a: Matrix, b: Matrix):
    b[1:-1, 1:-1] = 0.25 * (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:]) - np.sqrt(a[1:-1, 1:-1] ** 2)


def stencil_in_place(x: Vector):
    x[1:-1] = x[:-2] * 2 + x[2:] * 3


def operand_changes_first(x: Vector, y: Vector):
    doubled = x * 2
    x[:] = 7
    y[:] = doubled + 1


def row_of_the_target(a: Matrix):
    a[:] = a - a[0] * 2


def value_from_the_last_iteration(x: Vector, y: Vector):
    kept = np.zeros_like(x)
    for _ in range(3):
        y += kept
        kept[:] = y * 2
        x += kept


def leaves_before_overwriting(x: Vector, y: Vector):
    kept = np.zeros_like(x)
    for n in range(3):
        kept[:] = x + n
        y += kept
        if n == 1:
            break
        kept[:] = 0
    x[:] = kept


def periodic(a: Matrix, b: Matrix):
    b[:] = np.roll(a, 1, axis=0) - np.roll(a, -2, axis=1) + np.roll(a, 1, axis=1)


def independent_rows(a: Matrix, x: Vector):
    for i in range(N):
        total = np.sum(a[i] * a[i])
        a[i] /= total
        x[N - 1 - i] = total


def triangle(a: Square, x: Vector, y: Vector):
    for i in range(N):
        for j in range(i):
            y[i] -= a[i, j] * x[j]


def sum_into_the_row_before(a: Square, x: Vector):
    for i in range(N):
        for j in range(i):
            x[i - 1] += a[i, j]


def recurrence(x: Vector, y: Vector):
    for i in range(1, N):
        x[i] = x[i - 1] / 2 + y[i]


def reads_ahead(x: Vector):
    for i in range(N - 1):
        x[i] = x[i + 1] + 1


def running_total(x: Vector, y: Vector):
    total = 0.0
    for i in range(N):
        total += x[i]
        y[i] = total


def branches_in_a_map(a: Matrix, b: Matrix):
    for i, j in dace.map[0:N, 0:M]:
        if a[i, j] > 0.5 and i > 0:
            b[i, j] = a[i - 1, j]
        elif j == 1:
            b[i, j] = -1


def guarded_write(x: Vector, y: Vector):
    for i in range(N):
        if i + 1 < N:
            y[i + 1] = x[i]


def long_reductions(a: Matrix, x: Vector):
    x[0] = np.sum(a * a) + np.max(a) + np.sum(x @ a) + np.argmin(a)


def equal_to_its_maximum(a: Matrix, x: Vector):
    scores = a * 0.3 + 0.7 * a
    x[:] = np.sum(scores == np.max(scores, axis=1)[:, None], axis=1)


def rounded_products(x: Vector, y: Vector):
    y[:] = x
    x[:] = np.sqrt(x * x - y * y)


def matmuls(a: Matrix, b: Matrix, c: Square):
    c[:] = 2 * a @ b.T + c @ c + a[:, ::2] @ a[:, ::2].T
    c[1:] += (a @ a.T)[1:]


def matmul_in_loops(a: Matrix, b: Matrix, c: Square):
    for i in range(N):
        for j in range(N):
            for k in range(M):
                c[i, j] += 3 * a[i, k] * b[j, k]


def complex_numbers(z: dace.complex128[N, N], x: Vector):
    z[:] = z @ np.conj(z).T * np.exp(1j * x) / (2 + z)
    x[:] = np.abs(np.sum(z, axis=0)) + np.imag(z)[0]


def shrinking_temporaries(a: Square):
    for k in range(N - 1):
        a[k + 1 :, k:] = a[k:-1, k:] / 2 + a[k + 1 :, k:] / 4


def until_it_settles(x: Vector, y: Vector):
    change, count = 1.0, 0
    while change > 1e-3:
        new = (x + y) / 2
        change = np.max(np.abs(new - x))
        x[:] = new
        count += 1
    y[0] = count


def steered_by_a_sum(x: Vector, y: Vector):
    total = np.sum(x)
    for _ in range(4):
        if total > 1:
            x /= 3
        total = np.sum(x)
    y[0] = total


def serial_inside_vectors(a: Matrix):
    for i in range(1, N):
        a[i] += a[i - 1] / 4
        for j in range(1, M):
            a[i, j] += a[i, j - 1] / 2


def triangular_solve(a: Square, x: Vector):
    for i in range(N):
        x[i] = (x[i] - np.dot(a[i, :i], x[:i])) / (a[i, i] + N)


def reshaped(a: Matrix, b: Matrix):
    b[:] = np.reshape(np.reshape(a, (M, N)).T * 2, (N, M)) + np.sum(np.reshape(a, (N * M,)))


def matrices_times_vectors(a: Matrix, b: Square, x: Vector):
    x[:] = b @ x + a @ a[0] - np.sum(a, axis=1)


ALL = [value for value in list(globals().values()) if getattr(value, "__module__", "") == __name__]
