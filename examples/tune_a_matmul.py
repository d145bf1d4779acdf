"""Takes a matmul from plain maps through tiling to a split over ranks, and times each step beside the library's kernel.

Usage: python tune_a_matmul.py [DEVICE ...]
"""

import sys
import timeit

import numpy as np
import onnx.parser
from dace.sdfg.nodes import MapEntry
from dace.transformation.dataflow import MapInterchange, MapTiling

import shoal
from libnodes import Gemm
from sdfg_frontend import import_onnx
from transforms import GPUMultiTransformMap

ROWS, COLUMNS = 4, 64  # of a tile


def the_map(sdfg, *parameters):
    """The map over these parameters that belongs to the matmul's reduction."""
    entries = (node for node, _ in sdfg.all_nodes_recursive() if isinstance(node, MapEntry))
    return next(entry for entry in entries if "reduce" in entry.label and entry.map.params == list(parameters))


def expand(sdfg):
    """Gives a map over rows (_i0) and columns (_i1), around one over the terms of the sum (_r0)."""
    ((gemm, state),) = ((node, state) for node, state in sdfg.all_nodes_recursive() if isinstance(node, Gemm))
    gemm.expand(state, "maps")


def tile(sdfg):
    options = {"tile_sizes": (ROWS, COLUMNS), "divides_evenly": True}
    MapTiling.apply_to(sdfg, options, map_entry=the_map(sdfg, "_i0", "_i1"))


def interchange(sdfg):
    """Each term now goes to a whole tile, so that the innermost loop runs along rows in memory."""
    MapInterchange.apply_to(sdfg, outer_map_entry=the_map(sdfg, "_i0", "_i1"), inner_map_entry=the_map(sdfg, "_r0"))


def split(sdfg, ranks):
    """Gives each rank some rows of each map: the one that clears the sums, the tiles, and the one that stores them."""
    sdfg.apply_transformations_repeated(GPUMultiTransformMap, {"dim_idx": 0, "number_of_gpus": ranks})


def main(devices, size=512):
    square = f"float[{size}, {size}]"
    graph = f"matmul ({square} a, {square} b) => ({square} c) {{ c = MatMul(a, b) }}"
    source = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {graph}')
    inputs = dict(zip("ab", np.random.default_rng(0).random((2, size, size), np.float32), strict=True))
    model, expected = import_onnx(source), inputs["a"] @ inputs["b"]

    def measure(name, where):
        with shoal.compile(model, devices=where) as program:
            np.testing.assert_allclose(program.run(inputs)["c"], expected, rtol=1e-4)
            seconds = min(timeit.repeat(lambda: program.run(inputs), number=1, repeat=10))
        print(f"{name:12} {seconds * 1e3:8.2f} ms on", *where)

    measure("library", devices[:1])
    for step in (expand, tile, interchange):
        step(model.sdfg)
        measure(step.__name__, devices[:1])
    split(model.sdfg, len(devices))
    measure("split", devices)


if __name__ == "__main__":
    main(sys.argv[1:] or ["cpu", "cpu"])
