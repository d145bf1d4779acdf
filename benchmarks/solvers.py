"""Solvers as a NumPy user writes them. Each runs as it stands in NumPy, in CuPy and as a DaCe program.

``@kernel`` takes a function that makes the arguments from a size, and the size for a CPU and for a GPU.
"""

import types
from collections.abc import Callable
from dataclasses import dataclass

import dace
import numpy as np
from dace import complex128, float64, int64
from dace.frontend.python.parser import DaceProgram

N, M, K = (dace.symbol(name, dace.int64) for name in "NMK")


@dataclass(frozen=True)
class Kernel:
    function: Callable
    arguments: Callable[[int], dict]
    sizes: dict[str, int]

    def interpreted(self, module):
        """The function with ``module`` as its ``np``, and likewise the functions that it calls."""
        names = dict(globals(), np=module)
        for name, value in globals().items():
            if isinstance(value, DaceProgram):
                names[name] = types.FunctionType(value.f.__code__, names)
        return types.FunctionType(self.function.__code__, names)


KERNELS: dict[str, Kernel] = {}


def kernel(arguments, *, cpu, cuda):
    def register(function):
        KERNELS[function.__name__] = Kernel(function, arguments, {"cpu": cpu, "cuda": cuda})
        return function

    return register


def noise(*shape):
    return np.random.default_rng(shape).random(shape)


def dominant(n):
    """A symmetric matrix whose diagonal outweighs the rest."""
    a = noise(n, n) / n
    return a + a.T + np.diag(np.linspace(3, 300, n))


# Stencils


@kernel(lambda n: {"u": noise(n), "steps": 200}, cpu=100_000, cuda=1_000_000)
def diffusion_1d(u: float64[N], steps: int64):
    for _ in range(steps):
        u[1:-1] = u[1:-1] + 0.25 * (u[:-2] - 2 * u[1:-1] + u[2:])


@kernel(lambda n: {"a": noise(n, n), "b": noise(n, n), "steps": 10}, cpu=1000, cuda=8192)
def jacobi_2d(a: float64[N, N], b: float64[N, N], steps: int64):
    for _ in range(steps):
        b[1:-1, 1:-1] = 0.25 * (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:])
        a[1:-1, 1:-1] = 0.25 * (b[:-2, 1:-1] + b[2:, 1:-1] + b[1:-1, :-2] + b[1:-1, 2:])


@dace.program
def laplacian_3d(u):
    sides = u[:-2, 1:-1, 1:-1] + u[2:, 1:-1, 1:-1] + u[1:-1, :-2, 1:-1] + u[1:-1, 2:, 1:-1]
    return sides + u[1:-1, 1:-1, :-2] + u[1:-1, 1:-1, 2:] - 6 * u[1:-1, 1:-1, 1:-1]


@kernel(lambda n: {"a": noise(n, n, n), "b": noise(n, n, n), "steps": 5}, cpu=100, cuda=400)
def heat_3d(a: float64[N, N, N], b: float64[N, N, N], steps: int64):
    for _ in range(steps):
        b[1:-1, 1:-1, 1:-1] = a[1:-1, 1:-1, 1:-1] + 0.1 * laplacian_3d(a)
        a[1:-1, 1:-1, 1:-1] = b[1:-1, 1:-1, 1:-1] + 0.1 * laplacian_3d(b)


@kernel(lambda n: {"u": noise(n, n), "old": noise(n, n), "speed": noise(n, n), "steps": 30}, cpu=500, cuda=2000)
def wave_2d(u: float64[N, N], old: float64[N, N], speed: float64[N, N], steps: int64):
    for _ in range(steps):
        curvature = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]
        new = 2 * u[1:-1, 1:-1] - old[1:-1, 1:-1] + 0.2 * speed[1:-1, 1:-1] ** 2 * curvature
        old[:] = u
        u[1:-1, 1:-1] = new


@kernel(lambda n: {"q": noise(n, n), "steps": 30}, cpu=500, cuda=2000)
def periodic_advection(q: float64[N, N], steps: int64):
    for _ in range(steps):
        q[:] = q - 0.3 * (q - np.roll(q, 1, axis=0)) - 0.2 * (q - np.roll(q, 1, axis=1))


@kernel(lambda n: {"u": noise(2 * n + 2, 2 * n + 2), "steps": 20}, cpu=300, cuda=1500)
def red_black(u: float64[N, N], steps: int64):
    for _ in range(steps):
        u[1:-1:2, 1:-1:2] = (u[:-2:2, 1:-1:2] + u[2::2, 1:-1:2] + u[1:-1:2, :-2:2] + u[1:-1:2, 2::2]) / 4
        u[2:-1:2, 2:-1:2] = (u[1:-2:2, 2:-1:2] + u[3::2, 2:-1:2] + u[2:-1:2, 1:-2:2] + u[2:-1:2, 3::2]) / 4
        u[1:-1:2, 2:-1:2] = (u[:-2:2, 2:-1:2] + u[2::2, 2:-1:2] + u[1:-1:2, 1:-2:2] + u[1:-1:2, 3::2]) / 4
        u[2:-1:2, 1:-1:2] = (u[1:-2:2, 1:-1:2] + u[3::2, 1:-1:2] + u[2:-1:2, :-2:2] + u[2:-1:2, 2::2]) / 4


@kernel(lambda n: {"u": noise(n, n), "f": noise(n, n) / n, "tolerance": 2e-3}, cpu=300, cuda=600)
def poisson_to_tolerance(u: float64[N, N], f: float64[N, N], tolerance: float64):
    change = 1.0
    while change > tolerance:
        new = 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] + 0.1 * f[1:-1, 1:-1])
        change = np.max(np.abs(new - u[1:-1, 1:-1]))
        u[1:-1, 1:-1] = new


@dace.program
def carried(w, u, v):
    """``w`` after one step of upwind advection and diffusion."""
    centre = w[1:-1, 1:-1]
    drift = u[1:-1, 1:-1] * (centre - w[1:-1, :-2]) + v[1:-1, 1:-1] * (centre - w[:-2, 1:-1])
    return centre - 0.05 * drift + 0.1 * (w[1:-1, 2:] + w[1:-1, :-2] + w[2:, 1:-1] + w[:-2, 1:-1] - 4 * centre)


@kernel(lambda n: {name: np.zeros((n, n)) for name in "uvp"} | {"steps": 20}, cpu=200, cuda=400)
def driven_cavity(u: float64[N, N], v: float64[N, N], p: float64[N, N], steps: int64):
    for _ in range(steps):
        u[-1, :] = 1
        u_star = carried(u, u, v)
        v_star = carried(v, u, v)
        u[1:-1, 1:-1] = u_star
        v[1:-1, 1:-1] = v_star
        divergence = (u[1:-1, 2:] - u[1:-1, :-2] + v[2:, 1:-1] - v[:-2, 1:-1]) / 2
        for _sweep in range(20):
            p[1:-1, 1:-1] = (p[1:-1, 2:] + p[1:-1, :-2] + p[2:, 1:-1] + p[:-2, 1:-1] - divergence) / 4
            p[:, -1] = p[:, -2]
            p[:, 0] = p[:, 1]
            p[0, :] = p[1, :]
            p[-1, :] = 0
        u[1:-1, 1:-1] -= (p[1:-1, 2:] - p[1:-1, :-2]) / 2
        v[1:-1, 1:-1] -= (p[2:, 1:-1] - p[:-2, 1:-1]) / 2


@dace.program
def smooth(u, f):
    u[1:-1, 1:-1] = 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] + f[1:-1, 1:-1])


@dace.program
def restrict_residual(u, f, coarse):
    r = np.zeros_like(u)
    r[1:-1, 1:-1] = f[1:-1, 1:-1] - 4 * u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    around = r[1:-2:2, 2:-1:2] + r[3::2, 2:-1:2] + r[2:-1:2, 1:-2:2] + r[2:-1:2, 3::2]
    coarse[1:-1, 1:-1] = 2 * r[2:-1:2, 2:-1:2] + around / 2


@dace.program
def add_correction(u, e):
    u[::2, ::2] = u[::2, ::2] + e
    u[1::2, ::2] = u[1::2, ::2] + (e[:-1] + e[1:]) / 2
    u[::2, 1::2] = u[::2, 1::2] + (e[:, :-1] + e[:, 1:]) / 2
    u[1::2, 1::2] = u[1::2, 1::2] + (e[:-1, :-1] + e[1:, :-1] + e[:-1, 1:] + e[1:, 1:]) / 4


def grids(n):
    fine = {"u": np.zeros((4 * n + 1,) * 2), "f": noise(4 * n + 1, 4 * n + 1)}
    return fine | {"f2": np.zeros((2 * n + 1,) * 2), "f4": np.zeros((n + 1,) * 2), "cycles": 5}


@kernel(grids, cpu=128, cuda=512)
def multigrid(
    u: float64[4 * N + 1, 4 * N + 1],
    f: float64[4 * N + 1, 4 * N + 1],
    f2: float64[2 * N + 1, 2 * N + 1],
    f4: float64[N + 1, N + 1],
    cycles: int64,
):
    for _ in range(cycles):
        e2 = np.zeros_like(f2)
        e4 = np.zeros_like(f4)
        smooth(u, f)
        restrict_residual(u, f, f2)
        smooth(e2, f2)
        restrict_residual(e2, f2, f4)
        for _sweep in range(10):
            smooth(e4, f4)
        add_correction(e2, e4)
        smooth(e2, f2)
        add_correction(u, e2)
        smooth(u, f)


@kernel(lambda n: {"u": noise(n, n), "steps": 5}, cpu=480, cuda=2048)
def spectral_allen_cahn(u: float64[N, N], steps: int64):
    rows = np.fft.fftfreq(u.shape[0])
    columns = np.fft.rfftfreq(u.shape[0])
    damping = 1 / (1 + 40 * (rows[:, None] ** 2 + columns[None, :] ** 2))
    for _ in range(steps):
        u[:] = np.fft.irfft2(np.fft.rfft2(u + 0.1 * (u - u**3)) * damping, s=u.shape)


# Iterative solvers


@kernel(lambda n: {"a": dominant(n), "b": noise(n), "x": np.zeros(n)}, cpu=1000, cuda=6000)
def dense_cg(a: float64[N, N], b: float64[N], x: float64[N]):
    r = b - a @ x
    p = np.copy(r)
    norm = np.dot(r, r)
    for _ in range(200):
        q = a @ p
        alpha = norm / np.dot(p, q)
        x += alpha * p
        r -= alpha * q
        new_norm = np.dot(r, r)
        if new_norm < 1e-20:
            break
        p[:] = r + new_norm / norm * p
        norm = new_norm * 1


def banded(n):
    """Seven entries in each row, with their columns."""
    columns = (np.arange(n)[:, None] + [-1000, -30, -1, 0, 1, 30, 1000]) % n
    values = np.tile([-1.0, -1, -1, 6.1, -1, -1, -1], (n, 1))
    return {"values": values, "columns": columns, "b": noise(n), "x": np.zeros(n), "steps": 30}


@kernel(banded, cpu=100_000, cuda=2_000_000)
def sparse_cg(values: float64[N, K], columns: int64[N, K], b: float64[N], x: float64[N], steps: int64):
    r = np.copy(b)
    p = np.copy(b)
    norm = np.sum(r * r)
    for _ in range(steps):
        q = np.sum(values * p[columns], axis=1)
        alpha = norm / np.sum(p * q)
        x += alpha * p
        r -= alpha * q
        new_norm = np.sum(r * r)
        p[:] = r + new_norm / norm * p
        norm = new_norm * 1


@kernel(lambda n: {"a": noise(n, n), "x": noise(n), "steps": 20}, cpu=1500, cuda=8000)
def power_iteration(a: float64[N, N], x: float64[N], steps: int64):
    for _ in range(steps):
        y = (a @ x) @ a
        x[:] = y / np.sqrt(np.sum(y**2))


def labelled(n):
    return {"x": noise(n, 50) - 0.5, "y": np.round(noise(n)), "w": np.zeros(50), "steps": 20}


@kernel(labelled, cpu=20_000, cuda=1_000_000)
def logistic_regression(x: float64[N, M], y: float64[N], w: float64[M], steps: int64):
    for _ in range(steps):
        error = 1 / (1 + np.exp(-(x @ w))) - y
        w -= 1e-6 * (error @ x)


# Particles and statistics


@kernel(lambda n: {"x": noise(n, 3), "v": noise(n, 3), "mass": noise(n), "steps": 3}, cpu=600, cuda=6000)
def n_body(x: float64[N, 3], v: float64[N, 3], mass: float64[N], steps: int64):
    for _ in range(steps):
        d = x[None, :, :] - x[:, None, :]
        squared = np.sum(d * d, axis=2) + 0.01
        pull = mass[None, :] / (squared * np.sqrt(squared))
        v += 1e-4 * np.sum(d * pull[:, :, None], axis=1)
        x += 1e-2 * v


@kernel(lambda n: {"x": noise(n, 8), "centres": noise(n, 8)[:16].copy(), "steps": 3}, cpu=20_000, cuda=500_000)
def k_means(x: float64[N, M], centres: float64[K, M], steps: int64):
    for _ in range(steps):
        distances = np.sum((x[:, None, :] - centres[None, :, :]) ** 2, axis=2)
        nearest = np.argmin(distances, axis=1)
        for k in range(centres.shape[0]):
            is_member = (nearest == k).astype(np.float64)
            centres[k] = is_member @ x / np.maximum(np.sum(is_member), 1.0)


@kernel(lambda n: {"x": noise(n, 200)}, cpu=20_000, cuda=400_000)
def correlations(x: float64[N, M]):
    centred = x - np.mean(x, axis=0)
    scaled = centred / np.sqrt(np.sum(centred**2, axis=0))
    return scaled.T @ scaled


@kernel(lambda n: {"scores": noise(n, 500)}, cpu=4000, cuda=100_000)
def row_entropy(scores: float64[N, M]):
    weights = np.exp(scores - np.max(scores, axis=1)[:, None])
    shares = weights / np.sum(weights, axis=1)[:, None]
    return -np.sum(shares * np.log(shares), axis=1)


@kernel(lambda n: {"x": noise(n) + 0.5, "y": noise(n), "t": noise(n)}, cpu=1_000_000, cuda=40_000_000)
def damped_response(x: float64[N], y: float64[N], t: float64[N]):
    amplitude = np.sqrt(x**2 + y**2) * np.exp(-0.3 * t)
    return np.where(t > 0.5, amplitude * (1 - y / x), amplitude + 0.5 * t * x)


# Factorizations and products


@kernel(lambda n: {"a": dominant(n)}, cpu=400, cuda=1000)
def lu_by_updates(a: float64[N, N]):
    for k in range(a.shape[0] - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.multiply.outer(a[k + 1 :, k], a[k, k + 1 :])


@kernel(lambda n: {"a": dominant(n), "b": noise(n, 10)}, cpu=800, cuda=3000)
def factor_and_solve(a: float64[N, N], b: float64[N, M]):
    return np.linalg.cholesky(a), np.linalg.solve(a, b)


@kernel(lambda n: {"q": noise(n, 4 * n)}, cpu=150, cuda=200)
def orthonormalize_rows(q: float64[N, M]):
    for k in range(q.shape[0]):
        q[k] /= np.sqrt(np.dot(q[k], q[k]))
        for j in range(k + 1, q.shape[0]):
            q[j] -= np.dot(q[k], q[j]) * q[k]


@kernel(lambda n: {"lower": np.tril(dominant(n)), "x": noise(n)}, cpu=3000, cuda=3000)
def forward_substitution(lower: float64[N, N], x: float64[N]):
    x[0] /= lower[0, 0]
    for i in range(1, x.shape[0]):
        x[i] = (x[i] - np.dot(lower[i, :i], x[:i])) / lower[i, i]


@kernel(lambda n: {"off": noise(n, n), "diagonal": noise(n, n) + 3, "x": noise(n, n)}, cpu=1000, cuda=2000)
def tridiagonal_systems(off: float64[N, M], diagonal: float64[N, M], x: float64[N, M]):
    d = np.copy(diagonal)
    for i in range(1, x.shape[0]):
        factor = off[i] / d[i - 1]
        d[i] -= factor * off[i]
        x[i] -= factor * x[i - 1]
    x[-1] /= d[-1]
    for i in range(x.shape[0] - 2, -1, -1):
        x[i] = (x[i] - off[i + 1] * x[i + 1]) / d[i]


@kernel(
    lambda n: {"a": noise(n, n), "b": noise(n, n), "c": noise(n, n // 8), "d": noise(n, n // 8)}, cpu=800, cuda=4000
)
def product_chain(a: float64[N, N], b: float64[N, N], c: float64[N, M], d: float64[N, M]):
    d[:] = 0.5 * a @ b.T @ c + 2 * d


@kernel(lambda n: {"u": (noise(n, n) + 1j * dominant(n)) / 300, "rho": noise(n, n) + 0j}, cpu=300, cuda=2000)
def density_matrix(u: complex128[N, N], rho: complex128[N, N]):
    for _ in range(3):
        rho[:] = u @ rho @ np.conj(u).T
