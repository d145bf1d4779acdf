"""How compiling grows with the number of nodes, and how much memory it takes beside the weights.

Each model is compiled for the CPU in a process of its own, with nothing but the support library in the cache. The
exit status is 1 if ten times the nodes, crops, pads or joined inputs take over 13 times as long, or the peak is over
twice the weights plus 1 GB.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

#: Ten nodes, from x{n} to x{m}.
BLOCK = """
    t{n} = Transpose <perm = [1, 0]> (w{n})  p{n} = MatMul(x{n}, t{n})  q{n} = Add(p{n}, b{n})  r{n} = Relu(q{n})
    s{n} = Add(r{n}, x{n})  l{n} = LayerNormalization(s{n}, b{n})  e{n} = Tanh(l{n})  u{n} = ReduceMax(e{n}, last)
    d{n} = Mul(e{n}, u{n})  x{m} = Sub(d{n}, x{n})"""


#: Links of a chain on an open length, whose formula each of them lengthens.
LINKS = {
    "crops": "s{n} = Slice(x{n}, one, last)  x{m} = Relu(s{n})",
    "pads": """n{n} = Shape(x{n})  g{n} = Neg(n{n})  r{n} = Mod(g{n}, seven)  w{n} = Concat <axis = 0> (zero, r{n})
        p{n} = Pad(x{n}, w{n})  t{n} = Tanh(p{n})  x{m} = Slice(t{n}, zero, n{n})""",
}
HEAD = '<ir_version: 10, opset_import: ["" : 21]>'


def save_sized(path: str, kind: str, count: int) -> None:
    if kind in LINKS:
        numbers = "<int64[1] last = {-1}, int64[1] zero = {0}, int64[1] one = {1}, int64[1] seven = {7}>"
        body = " ".join(LINKS[kind].format(n=n, m=n + 1) for n in range(count))
        graph = f"(float[length] x0) => (x{count}) {numbers} {{ {body} }}"
    else:
        inputs = ", ".join(f"float[batch, {f'n{n}' if 'open' in kind else 2}] x{n}" for n in range(count))
        graph = f"({inputs}) => (y) {{ y = Concat <axis = 1> ({', '.join(f'x{n}' for n in range(count))}) }}"
    onnx.save(onnx.parser.parse_model(f"{HEAD} sized {graph}"), path)


def save(path: str, nodes: int, width: int, is_external: bool) -> int:
    """Gives the bytes of the weights."""
    blocks = nodes // 10
    body = "".join(BLOCK.format(n=n, m=n + 1) for n in range(blocks))
    model = onnx.parser.parse_model(
        f"{HEAD} chain (float[batch, {width}] x0) => (x{blocks})<int64[1] last = {{-1}}> {{ {body} }}"
    )
    rng = np.random.default_rng(0)
    for n in range(blocks):
        for name, shape in ((f"w{n}", (width, width)), (f"b{n}", width)):
            model.graph.initializer.append(onnx.numpy_helper.from_array(rng.random(shape, np.float32), name))
    onnx.save(model, path, save_as_external_data=is_external, location=f"{Path(path).name}.data")
    return blocks * (width + 1) * width * 4


def measure(path: str) -> dict[str, float]:
    import shoal

    def usage() -> list[resource.struct_rusage]:
        return [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]

    before, start = usage(), time.perf_counter()
    shoal.compile(path, devices="cpu").close()
    wall, after = time.perf_counter() - start, usage()
    return {
        "wall": wall,
        "cpu": sum(b.ru_utime + b.ru_stime - a.ru_utime - a.ru_stime for a, b in zip(before, after, strict=True)),
        "peak": 1024 * sum(used.ru_maxrss for used in after),  # Python's and the compiler's, as if at one moment
    }


def apart(function: str, *arguments: object) -> object:
    """A child starts with its parent's peak, so this process must stay small."""
    return json.loads(subprocess.check_output([sys.executable, __file__, function, json.dumps(arguments)]))


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SHOAL_CACHE_DIR"] = f"{folder}/cache"

        def run(nodes: int, width: int, is_external: bool = False) -> dict[str, float]:
            path = f"{folder}/{nodes}-{width}-{is_external}.onnx"
            return {"weights": apart("save", path, nodes, width, is_external)} | apart("measure", path)

        run(10, 8)
        small, large = run(200, 64), run(2000, 64)
        for clock in ("wall", "cpu"):
            ratio = large[clock] / small[clock]
            print(f"{clock} time: 200 nodes {small[clock]:.1f} s, 2,000 nodes {large[clock]:.1f} s, {ratio:.1f} times")
        holds = large["wall"] <= 13 * small["wall"]
        for kind, count in {"crops": 20, "pads": 20, "joined inputs": 100, "joined inputs of open sizes": 100}.items():
            times = []
            for number in (count, 10 * count):
                apart("save_sized", path := f"{folder}/{kind}-{number}.onnx", kind, number)
                times.append(apart("measure", path)["wall"])
            few, many = times
            print(f"{kind}: {count} take {few:.1f} s, {10 * count:,} take {many:.1f} s, {many / few:.1f} times")
            holds &= many <= 13 * few
        for what, found in {
            "2,000 nodes": large,
            "weights inside the file": run(220, 4096),
            "weights as external data": run(240, 4096, True),
        }.items():
            weights, peak = found["weights"] / 1e9, found["peak"] / 1e9
            print(f"{what}: {weights:.2f} GB of weights, peak {peak:.2f} GB, limit {2 * weights + 1:.2f} GB")
            holds &= peak < 2 * weights + 1
    return int(not holds)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.exit(main())
    print(
        json.dumps({"save": save, "save_sized": save_sized, "measure": measure}[sys.argv[1]](*json.loads(sys.argv[2])))
    )
