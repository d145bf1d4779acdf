"""The solvers of solvers.py as a JAX user writes them, each as one compiled function.

Arrays cannot change in JAX, so each gives the new values of its arguments by name, and its own results as "returned".
Shapes cannot change in a loop either, so triangular loops use masks.
"""

import jax
import jax.numpy as np
from jax.lax import fori_loop, scan, while_loop

jax.config.update("jax_enable_x64", True)

INNER = np.s_[1:-1, 1:-1]


def repeat(steps, step, state):
    return fori_loop(0, steps, lambda _, state: step(state), state)


def around(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]


def diffusion_1d(u, steps):
    return {"u": repeat(steps, lambda u: u.at[1:-1].add(0.25 * (u[:-2] - 2 * u[1:-1] + u[2:])), u)}


def in_turn(sweep, a, b, steps):
    def step(state):
        b = sweep(state["a"], state["b"])
        return {"a": sweep(b, state["a"]), "b": b}

    return repeat(steps, step, {"a": a, "b": b})


def jacobi_2d(a, b, steps):
    return in_turn(lambda old, new: new.at[INNER].set(0.25 * around(old)), a, b, steps)


def heat_3d(a, b, steps):
    def sweep(u, new):
        centre = u[1:-1, 1:-1, 1:-1]
        sides = around(u[:, :, 1:-1]) + u[1:-1, 1:-1, :-2] + u[1:-1, 1:-1, 2:]
        return new.at[1:-1, 1:-1, 1:-1].set(centre + 0.1 * (sides - 6 * centre))

    return in_turn(sweep, a, b, steps)


def wave_2d(u, old, speed, steps):
    def step(state):
        u, old = state["u"], state["old"]
        new = 2 * u[INNER] - old[INNER] + 0.2 * speed[INNER] ** 2 * (around(u) - 4 * u[INNER])
        return {"u": u.at[INNER].set(new), "old": u}

    return repeat(steps, step, {"u": u, "old": old})


def periodic_advection(q, steps):
    return {"q": repeat(steps, lambda q: q - 0.3 * (q - np.roll(q, 1, 0)) - 0.2 * (q - np.roll(q, 1, 1)), q)}


def red_black(u, steps):
    i, j = np.ogrid[: len(u) - 2, : len(u) - 2]

    def step(u):
        for colour in range(2):
            u = u.at[INNER].set(np.where((i + j) % 2 == colour, around(u) / 4, u[INNER]))
        return u

    return {"u": repeat(steps, step, u)}


def poisson_to_tolerance(u, f, tolerance):
    def step(state):
        u = state[0]
        new = 0.2 * (u[INNER] + around(u) + 0.1 * f[INNER])
        return u.at[INNER].set(new), np.max(np.abs(new - u[INNER]))

    return {"u": while_loop(lambda state: state[1] > tolerance, step, (u, 1.0))[0]}


def driven_cavity(u, v, p, steps):
    def carried(w, u, v):
        drift = u[INNER] * (w[INNER] - w[1:-1, :-2]) + v[INNER] * (w[INNER] - w[:-2, 1:-1])
        return w.at[INNER].set(w[INNER] - 0.05 * drift + 0.1 * (around(w) - 4 * w[INNER]))

    def step(state):
        u, v = state["u"].at[-1].set(1), state["v"]
        u, v = carried(u, u, v), carried(v, u, v)
        divergence = (u[1:-1, 2:] - u[1:-1, :-2] + v[2:, 1:-1] - v[:-2, 1:-1]) / 2

        def sweep(p):
            p = p.at[INNER].set((around(p) - divergence) / 4)
            p = p.at[:, -1].set(p[:, -2]).at[:, 0].set(p[:, 1])
            return p.at[0].set(p[1]).at[-1].set(0)

        p = repeat(20, sweep, state["p"])
        u, v = u.at[INNER].add((p[1:-1, :-2] - p[1:-1, 2:]) / 2), v.at[INNER].add((p[:-2, 1:-1] - p[2:, 1:-1]) / 2)
        return {"u": u, "v": v, "p": p}

    return repeat(steps, step, {"u": u, "v": v, "p": p})


def multigrid(u, f, f2, f4, cycles):
    def smooth(u, f):
        return u.at[INNER].set(0.2 * (u[INNER] + around(u) + f[INNER]))

    def restricted(u, f, coarse):
        r = np.pad(f[INNER] - 4 * u[INNER] + around(u), 1)
        sides = r[1:-2:2, 2:-1:2] + r[3::2, 2:-1:2] + r[2:-1:2, 1:-2:2] + r[2:-1:2, 3::2]
        return coarse.at[INNER].set(2 * r[2:-1:2, 2:-1:2] + sides / 2)

    def corrected(u, e):
        for _ in range(2):  # interpolates along the rows, and then along the columns
            between = np.stack([e[:-1], (e[:-1] + e[1:]) / 2], 1).reshape(-1, e.shape[1])
            e = np.concatenate([between, e[-1:]]).T
        return u + e

    def cycle(state):
        u = smooth(state["u"], f)
        f2 = restricted(u, f, state["f2"])
        e2 = smooth(np.zeros_like(f2), f2)
        f4 = restricted(e2, f2, state["f4"])
        e4 = repeat(10, lambda e: smooth(e, f4), np.zeros_like(f4))
        return {"u": smooth(corrected(u, smooth(corrected(e2, e4), f2)), f), "f2": f2, "f4": f4}

    return repeat(cycles, cycle, {"u": u, "f2": f2, "f4": f4})


def spectral_allen_cahn(u, steps):
    damping = 1 / (1 + 40 * (np.fft.fftfreq(len(u))[:, None] ** 2 + np.fft.rfftfreq(len(u)) ** 2))
    return {"u": repeat(steps, lambda u: np.fft.irfft2(np.fft.rfft2(u + 0.1 * (u - u**3)) * damping, u.shape), u)}


def conjugate_gradients(multiply, r, x, steps, tolerance):
    def step(state):
        count, x, r, p, norm = state
        q = multiply(p)
        alpha = norm / (p @ q)
        r = r - alpha * q
        return count + 1, x + alpha * p, r, r + r @ r / norm * p, r @ r

    return {"x": while_loop(lambda state: (state[0] < steps) & (state[-1] >= tolerance), step, (0, x, r, r, r @ r))[1]}


def dense_cg(a, b, x):
    return conjugate_gradients(lambda p: a @ p, b - a @ x, x, 200, 1e-20)


def sparse_cg(values, columns, b, x, steps):
    return conjugate_gradients(lambda p: np.sum(values * p[columns], 1), b, x, steps, 0)


def power_iteration(a, x, steps):
    def step(x):
        y = (a @ x) @ a
        return y / np.sqrt(np.sum(y**2))

    return {"x": repeat(steps, step, x)}


def logistic_regression(x, y, w, steps):
    return {"w": repeat(steps, lambda w: w - 1e-6 * ((1 / (1 + np.exp(-(x @ w))) - y) @ x), w)}


def n_body(x, v, mass, steps):
    def step(state):
        d = state["x"][None] - state["x"][:, None]
        squared = np.sum(d * d, 2) + 0.01
        v = state["v"] + 1e-4 * np.sum(d * (mass / (squared * np.sqrt(squared)))[:, :, None], 1)
        return {"x": state["x"] + 1e-2 * v, "v": v}

    return repeat(steps, step, {"x": x, "v": v})


def k_means(x, centres, steps):
    def step(centres):
        members = jax.nn.one_hot(np.argmin(np.sum((x[:, None] - centres) ** 2, 2), 1), len(centres), dtype=x.dtype).T
        return members @ x / np.maximum(np.sum(members, 1), 1)[:, None]

    return {"centres": repeat(steps, step, centres)}


def correlations(x):
    centred = x - np.mean(x, 0)
    scaled = centred / np.sqrt(np.sum(centred**2, 0))
    return {"returned": [scaled.T @ scaled]}


def row_entropy(scores):
    shares = jax.nn.softmax(scores, 1)
    return {"returned": [-np.sum(shares * np.log(shares), 1)]}


def damped_response(x, y, t):
    amplitude = np.sqrt(x**2 + y**2) * np.exp(-0.3 * t)
    return {"returned": [np.where(t > 0.5, amplitude * (1 - y / x), amplitude + 0.5 * t * x)]}


def lu_by_updates(a):
    def step(k, a):
        is_later = np.arange(len(a)) > k
        column = np.where(is_later, a[:, k] / a[k, k], a[:, k])
        return (a - np.outer(column * is_later, a[k] * is_later)).at[:, k].set(column)

    return {"a": fori_loop(0, len(a) - 1, step, a)}


def factor_and_solve(a, b):
    return {"returned": [np.linalg.cholesky(a), np.linalg.solve(a, b)]}


def orthonormalize_rows(q):
    def step(k, q):
        row = q[k] / np.sqrt(q[k] @ q[k])
        return (q - np.outer(q @ row * (np.arange(len(q)) > k), row)).at[k].set(row)

    return {"q": fori_loop(0, len(q), step, q)}


def forward_substitution(lower, x):
    def step(i, x):
        return x.at[i].set((x[i] - lower[i] @ np.where(np.arange(len(x)) < i, x, 0)) / lower[i, i])

    return {"x": fori_loop(0, len(x), step, x)}


def tridiagonal_systems(off, diagonal, x):
    def down(last, row):
        factor = row[0] / last[0]
        return ((row[1] - factor * row[0], row[2] - factor * last[1]),) * 2

    def up(last, row):
        return ((row[2] - row[0] * last) / row[1],) * 2

    first = diagonal[0], x[0]
    rows = scan(down, first, (off[1:], diagonal[1:], x[1:]))[1]
    d, x = (np.concatenate([one[None], others]) for one, others in zip(first, rows, strict=True))
    return {"x": scan(up, x[0], (np.pad(off[1:], ((0, 1), (0, 0))), d, x), reverse=True)[1]}


def product_chain(a, b, c, d):
    return {"d": 0.5 * a @ b.T @ c + 2 * d}


def density_matrix(u, rho):
    return {"rho": repeat(3, lambda rho: u @ rho @ np.conj(u).T, rho)}
