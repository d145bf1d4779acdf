"""The bandwidth of generated GPU kernels, beside that of a plain copy on the same card."""

import functools

import cupy
import onnx.parser
from timing import race

import shoal

ROWS, COLUMNS = 1 << 17, 2048
#: The graph's body, and how often it moves each element of its input.
KERNELS = {
    "elementwise chain": ("[n, 2048] y) { a = Sigmoid(x) b = Mul(x, a) c = Add(b, x) y = Relu(c) }", 2),
    "row maxima": ("[n, 1] y) { y = ReduceMax <axes = [1]> (x) }", 1),
}


def main():
    for kind, dtype in [("float", "float32"), ("float16", "float16")]:
        x = cupy.random.rand(ROWS, COLUMNS, dtype="float32").astype(dtype)
        target = cupy.empty_like(x)

        def copy(x=x, target=target):
            target.data.copy_from_device_async(x.data, x.nbytes)
            cupy.cuda.get_current_stream().synchronize()

        for name, (body, passes) in KERNELS.items():
            text = f'<ir_version: 8, opset_import: ["" : 17]> kernel ({kind}[n, 2048] x) => ({kind}{body}'
            with shoal.compile(onnx.parser.parse_model(text), devices="cuda") as program:
                timings = race({"copy": copy, "shoal": functools.partial(program.run, {"x": x})}, seconds=0.2)
            own, peak = passes * x.nbytes / timings["shoal"].median / 1e9, 2 * x.nbytes / timings["copy"].median / 1e9
            print(f"{name}, {dtype}: {own:.2f} TB/s, {own / peak:.0%} of a copy's {peak:.2f}")


if __name__ == "__main__":
    main()
