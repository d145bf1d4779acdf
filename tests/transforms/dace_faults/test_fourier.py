"""np.fft in DaCe programs equals NumPy's."""

import dace
import numpy as np
import pytest

import shoal
from libnodes import FFT
from tests.ranks import on

N, M = dace.symbol("N"), dace.symbol("M")
Real, Complex = dace.float64[N, M], dace.complex128[N, M]


def noise(shape, dtype):
    parts = np.random.default_rng(shape).standard_normal((2, *shape))
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0] * 9).astype(dtype)


def assert_same(results, expected, where=""):
    for number, (result, value) in enumerate(zip(results, expected, strict=True)):
        assert (result.shape, result.dtype) == (value.shape, value.dtype), f"result {number} {where}"
        bound = 40 * np.finfo(value.dtype).eps * np.abs(value).max()
        np.testing.assert_allclose(result, value, 0, bound, err_msg=f"result {number} {where}")


def lines(x: Real, z: Complex, small: dace.complex64[N, M]):
    return (
        np.fft.fft(z),
        np.fft.ifft(z, axis=0),
        np.fft.rfft(x),
        np.fft.irfft(z, z.shape[1]),
        np.fft.irfft(z, 2 * z.shape[0] - 1, axis=0),
        np.fft.ifft(small),
        np.fft.irfft(small, z.shape[1]),
        np.fft.rfft(x.astype(np.float32), axis=0),
    )


def test_every_kind_of_length(device):
    """Each radix, primes on both sides of the largest, and lines that are few, many, short and long."""
    short = [(1, 1), (1, 2), (3, 5), (8, 16), (17, 30), (9, 7 * 11 * 13), (61, 67), (2, 59 * 61), (33, 134)]
    with shoal.compile(dace.program(lines), devices=device) as program:
        assert {node.implementation for node, _ in program.sdfg.all_nodes_recursive() if isinstance(node, FFT)} == {
            "cuFFT" if "cuda" in str(device) else "stockham"
        }
        for shape in (*short, (1, 512), (1, 1 << 17), (17, 4100), (2, 10007), (6000, 3), (1, 3**9)):
            given = [noise(shape, dtype) for dtype in (np.float64, np.complex128, np.complex64)]
            for _ in range(3):
                assert_same(program(*given), lines(*given), f"at {shape}")


@pytest.mark.slow
def test_the_formula_gives_the_same(device, monkeypatch):
    monkeypatch.setattr(FFT, "default_implementation", "pure")
    with shoal.compile(dace.program(lines), devices=device) as program:
        for shape in ((1, 2), (4, 7), (5, 6)):
            given = [noise(shape, dtype) for dtype in (np.float64, np.complex128, np.complex64)]
            assert_same(program(*given), lines(*given), f"at {shape}")


def options(x: dace.float64[N, M, 6], counts: dace.int32[N, M], spacing: dace.float64):
    spectrum = np.fft.rfftn(x)
    return (
        np.fft.irfftn(spectrum, norm="ortho"),
        np.fft.fft2(x, axes=(0, 1), norm="forward"),
        np.fft.ifftn(x, s=(3, 9), axes=(1, 2)),
        np.fft.irfft2(np.fft.rfft2(counts), s=counts.shape),
        np.fft.fft(x[1], n=4),
        np.fft.rfft(x[:, 1, 1]),
        np.fft.ifft(spectrum[1:, ::2, 2], axis=0),
        np.fft.fftshift(x),
        np.fft.ifftshift(x, axes=1),
        np.fft.fftfreq(x.shape[0], spacing),
        np.fft.fftfreq(x.shape[1], d=1 / x.shape[1]),
        np.fft.rfftfreq(9),
    )


@pytest.mark.parametrize("devices", on("cpu", "cuda", "~cpu cpu cpu", "cuda cuda"))
@pytest.mark.filterwarnings("ignore:About")
def test_axes_lengths_norms_and_slices(devices):
    with shoal.compile(dace.program(options), devices=devices) as program:
        for shape in ((2, 2), (5, 4), (8, 7)):
            given = noise((*shape, 6), np.float64), noise(shape, np.int32), 0.3
            assert_same(program(*given), options(*given), f"at {shape}")


def test_half_of_a_spectrum_fits_an_argument_of_that_length():
    def power(x: dace.float64[N], y: dace.float64[N // 2 + 1]):
        y[:] = np.abs(np.fft.rfft(x)) ** 2 * np.fft.rfftfreq(x.shape[0])
        x[:] = np.fft.irfft(y, x.shape[0]) + np.fft.irfft(np.fft.rfft(x), x.shape[0])

    with shoal.compile(dace.program(power), devices="cpu") as program:
        for n in (8, 9):
            found, expected = ([noise((n,), np.float64), np.zeros(5)] for _ in range(2))
            program(*found)
            power(*expected)
            assert_same(found, expected)


def vectors(x: dace.float64[N], z: dace.complex128[N]):
    return np.fft.fft(x), np.fft.ifft(z, norm="ortho")


def slices(x: dace.float64[N], z: Complex):
    return np.fft.ifft(z[1]), np.fft.ifft(z[:, 0])


@pytest.mark.parametrize(("function", "shape", "simplify"), [(vectors, (12,), True), (slices, (12, 5), False)])
def test_a_graph_that_the_user_parsed_takes_the_fast_transform(function, shape, simplify):
    given = noise((12,), np.float64), noise(shape, np.complex128)
    with shoal.compile(dace.program(function).to_sdfg(simplify=simplify), devices="cpu") as program:
        assert_same(program(*given), function(*given))
        assert sum(isinstance(node, FFT) for node, _ in program.sdfg.all_nodes_recursive()) == 2


def test_a_transform_that_simplification_has_lost_is_refused():
    with pytest.raises(shoal.Error, match="removed by DaCe's simplification"):
        shoal.compile(dace.program(slices).to_sdfg(), devices="cpu")


def test_dace_still_drops_the_axis_so_such_a_graph_is_refused():
    def columns(z: Complex):
        return np.fft.fft(z, axis=0)

    sdfg = dace.program(columns).to_sdfg()
    (node,) = (node for node, _ in sdfg.all_nodes_recursive() if isinstance(node, dace.nodes.LibraryNode))
    assert not any("ax" in name for name in node.__properties__)
    with pytest.raises(shoal.Error, match=r"dropped the axis .* Pass the program itself"):
        shoal.compile(sdfg, devices="cpu")


def no_such_axis(z: Complex):
    return np.fft.fft(z, axis=2)


def no_such_norm(z: Complex):
    return np.fft.fft2(z, norm="unit")


def not_real(z: Complex):
    return np.fft.rfft(z)


def no_points(z: Complex):
    return np.fft.fft(z, 0)


@pytest.mark.parametrize(
    ("function", "message"),
    [(no_such_axis, "no axis"), (no_such_norm, "Use one of"), (not_real, "is complex"), (no_points, "0 is no length")],
)
def test_a_wrong_argument_is_named(function, message):
    with pytest.raises(shoal.Error, match=message):
        shoal.compile(dace.program(function), devices="cpu")
