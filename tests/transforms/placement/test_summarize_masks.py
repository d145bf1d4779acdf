import numpy as np
import pytest

import sdfg_frontend
import shoal
from libnodes import Attention
from libnodes.build.settings import dace_settings
from libnodes.expression import rewrite
from libnodes.formulas.evaluate import evaluate
from libnodes.formulas.space import output_axes
from tests.libnodes.nodes.test_one_pass import attention
from tests.models import assert_close, parse, passes_for, randoms

LAYERS = """(float16[{n}, 2, {s}, 16] x, float16[{n}, 1, {s}, {s}] mask) => (float16[{n}, 2, {s}, 16] y) {{
    a = Attention(x, x, x, mask)  y = Attention(a, x, x, mask)
}}"""
LOWEST = np.finfo(np.float16).min


def test_layers_share_one_summary_of_their_mask():
    model = sdfg_frontend.import_onnx(parse(LAYERS.format(n=1, s=150), 23))
    with dace_settings("90"):
        for step in passes_for(model, on_gpu=True)[:-2]:
            step.apply_pass(model.sdfg, {})
    found = [pair for pair in model.sdfg.all_nodes_recursive() if isinstance(pair[0], Attention)]
    (tiles,), state = {node.edges(state)["_tiles"].src for node, state in found}, found[0][1]

    def value(access, mask):
        if access.data == "mask" or not state.in_degree(access):
            return mask
        node = state.in_edges(access)[0].src
        inputs = {edge.dst_conn: value(edge.src, mask) for edge in state.in_edges(node)}
        shape = access.desc(model.sdfg).shape
        places = (dict(zip(map(str, output_axes(len(shape))), at, strict=True)) for at in np.ndindex(shape))
        return np.reshape([evaluate(rewrite(node.body, at), (), inputs) for at in places], shape)

    causal = np.where(np.tri(150), 0, LOWEST).astype(np.float16)[None, None]
    assert value(tiles, causal)[0, 0].tolist() == [[2, 0, 0], [1, 2, 0], [1, 1, 2]]
    causal[..., 70, :] = LOWEST  # all keys count for a query that sees none
    assert value(tiles, causal)[0, 0].tolist() == [[2, 0, 0], [2, 2, 2], [1, 1, 2]]


@pytest.mark.gpu
def test_masks_of_any_length_match_numpy():
    with shoal.compile(parse(LAYERS.format(n="n", s="s"), 23), devices="cuda") as program:
        for length in (1, 64, 65, 200, 2200):
            row, column = np.indices((length, length))
            hidden = np.stack([column > row, abs(column - row) > 70, column < length - 1, column < 0])[:, None]
            x, mask = randoms(0, np.float16, x=(4, 2, length, 16))["x"], (hidden * LOWEST).astype(np.float16)
            wide = x.astype(float)
            expected = attention(attention(wide, wide, wide, mask), wide, wide, mask)
            assert_close(program.run({"x": x, "mask": mask})["y"], expected, 6e-3, f"{length} keys")
