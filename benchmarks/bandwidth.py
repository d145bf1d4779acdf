"""The bandwidth of generated GPU kernels, beside that of a plain copy on the same card."""

import functools

import cupy
import dace
import onnx.parser
import solvers
from timing import race

import shoal

ROWS, COLUMNS = 1 << 17, 2048
#: The graph's body, and how often it moves each element of its input.
KERNELS = {
    "elementwise chain": ("[n, 2048] y) { a = Sigmoid(x) b = Mul(x, a) c = Add(b, x) y = Relu(c) }", 2),
    "row maxima": ("[n, 1] y) { y = ReduceMax <axes = [1]> (x) }", 1),
}


#: The side of each stencil's grid. A step is two sweeps, each of which reads one grid and writes the other.
STENCILS = {"jacobi_2d": (16384,) * 2, "heat_3d": (640,) * 3}


def copy(source, target):
    target.data.copy_from_device_async(source.data, source.nbytes)
    cupy.cuda.get_current_stream().synchronize()


def report(title, call, passes, x):
    """``call`` moves ``passes`` times the bytes of ``x``."""
    timings = race({"copy": functools.partial(copy, x, cupy.empty_like(x)), "shoal": call}, seconds=0.2)
    own, peak = passes * x.nbytes / timings["shoal"].median / 1e9, 2 * x.nbytes / timings["copy"].median / 1e9
    print(f"{title}: {own:.2f} TB/s, {own / peak:.0%} of a copy's {peak:.2f}")


def main():
    for name, shape in STENCILS.items():
        a, b = (cupy.random.rand(*shape) for _ in range(2))
        with shoal.compile(dace.program(solvers.KERNELS[name].function), devices="cuda") as program:
            report(f"{name}, float64", functools.partial(program, a, b, 2), 8, a)
    for kind, dtype in [("float", "float32"), ("float16", "float16")]:
        x = cupy.random.rand(ROWS, COLUMNS, dtype="float32").astype(dtype)
        for name, (body, passes) in KERNELS.items():
            text = f'<ir_version: 8, opset_import: ["" : 17]> kernel ({kind}[n, 2048] x) => ({kind}{body}'
            with shoal.compile(onnx.parser.parse_model(text), devices="cuda") as program:
                report(f"{name}, {dtype}", functools.partial(program.run, {"x": x}), passes, x)


if __name__ == "__main__":
    main()
