"""Draws the manual's pictures from real graphs, and the README's chart from its table. It needs the extra `docs`."""

import itertools
import re
from pathlib import Path

import dace
import matplotlib.pyplot as plt
import numpy as np
import onnx
from matplotlib.patches import Rectangle

import shoal
from libnodes import Operator
from libnodes.operator import is_constant
from shoal._compiler.builder import Builder
from shoal._compiler.sources import ModelSource
from shoal._devices import Device
from transforms import GPUMultiTransformMap
from transforms.graph import in_dependency_order

HERE = Path(__file__).parent
COLORS = ("#2a6fb8", "#c9620a", "#2e8b57", "#8a4fb0")
N = dace.symbol("N")
MODEL = """<ir_version: 10, opset_import: ["": 21]> block (float[n, 8, 16, 16] x) => (float[n, 8] y) {
    [Conv] c = Conv<pads = [1, 1, 1, 1]>(x, w)
    [BatchNorm] b = BatchNormalization(c, v, v, v, v)
    [Add] a = Add(b, x)
    [Relu] r = Relu(a)
    [Mean] m = ReduceMean<keepdims = 0>(r, axes)
    [Sigmoid] y = Sigmoid(m)
}"""


def save(figure, name):
    figure.savefig(HERE / name, bbox_inches="tight", metadata={"Date": None, "Creator": None})


def nodes_of(sdfg):
    """A label for each operator, and the positions of those that it reads."""
    found, writers = [], {}
    for state in sdfg.states():
        for node in (node for node in in_dependency_order(state) if isinstance(node, Operator)):
            operands, edges = node.operands(state), node.edges(state)
            if is_constant(sdfg.arrays[edges["_y"].data.data]):
                continue
            fused = [name[1:] for name in ("_bias", "_residual") if name in operands]
            fused += [name for name in [getattr(node, "activation", "none")] if name != "none"]
            moves = getattr(node, "only_moves", False)
            detail = " + ".join(fused) or ("change of layout" if moves else node.origin)
            title = type(node).__name__ + (f" ({node.implementation})" if node.implementation else "")
            reads = {writers[e.data.data] for name, e in edges.items() if name != "_y" and e.data.data in writers}
            writers[edges["_y"].data.data] = len(found)
            found.append((f"{title}\n{detail}", sorted(reads)))
    return found


def passes():
    model, rng = onnx.parser.parse_model(MODEL), np.random.default_rng(0)
    weights = {"w": rng.random((8, 8, 3, 3), np.float32), "v": 1 + rng.random(8, np.float32), "axes": np.array([2, 3])}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    stages = []

    def watch(name, sdfg):
        now = nodes_of(sdfg)
        if not stages or sorted(label for label, _ in now) != sorted(label for label, _ in stages[-1][1]):
            stages.append((name, now))

    Builder([Device()], watch=watch).build(ModelSource.of(model, None))
    figure, axes = plt.subplots(figsize=(2.2 * len(stages), 4.4))
    for column, (name, found) in enumerate(stages):
        axes.text(column, 0.75, name, ha="center", weight="bold")
        for row, (label, reads) in enumerate(found):
            box = {"boxstyle": "round,pad=0.4", "fc": "#dce9f7" if "Conv" in label[:4] else "#eeeeee", "ec": "#777777"}
            axes.text(column, -row, label, ha="center", va="center", bbox=box, size=9)
            for source in reads:
                bend = f"arc3,rad={0 if source == row - 1 else 1.1}"
                arrow = {"arrowstyle": "->", "color": "#555555", "connectionstyle": bend}
                axes.annotate("", (column, 0.3 - row), (column, -0.3 - source), arrowprops=arrow)
    axes.set(xlim=(-0.5, len(stages) - 0.5), ylim=(0.5 - len(stages[0][1]), 1))
    axes.axis("off")
    save(figure, "passes.svg")


@dace.program
def sweep(u: dace.float64[N, N], v: dace.float64[N, N]):
    for i, j in dace.map[1 : N - 1, 1 : N - 1]:
        v[i, j] = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]


def halos(size=14, gap=2.6):
    figure, all_axes = plt.subplots(1, 2, figsize=(8, 4.6))
    for axes, (title, options) in zip(
        all_axes, {"dim_idx=0": {"dim_idx": 0}, "grid=[2, 2]": {"grid": [2, 2]}}.items(), strict=True
    ):
        (sdfg := sweep.to_sdfg()).apply_transformations_repeated(GPUMultiTransformMap, options)
        with shoal.compile(sdfg, devices=["cpu"] * 4) as program:
            pieces = program.put("u", np.zeros((size, size)))._storage.distribution.pieces[:4]
        owners = {at: piece.rank for piece in pieces for home in piece.homes for at in itertools.product(*home)}
        starts = [sorted({piece.origin[dim] for piece in pieces}) for dim in (0, 1)]
        for piece in pieces:
            down, across = (gap * own.index(first) for own, first in zip(starts, piece.origin, strict=True))
            held = (range(first, first + count) for first, count in zip(piece.origin, piece.layout.shape, strict=True))
            for i, j in itertools.product(*held):
                look = {"fc": COLORS[owners[i, j]], "alpha": 1 if owners[i, j] == piece.rank else 0.3, "ec": "white"}
                axes.add_patch(Rectangle((j + across, i + down), 1, 1, **look))
            middle = [np.mean(indices) + 0.5 for indices in piece.homes[0]]
            look = {"ha": "center", "va": "center", "bbox": {"fc": "white", "ec": "none", "boxstyle": "round"}}
            axes.text(middle[1] + across, middle[0] + down, f"rank {piece.rank}", **look)
        axes.autoscale_view()
        axes.set(title=title, aspect="equal")
        axes.invert_yaxis()
        axes.axis("off")
    figure.text(
        0.5, 0.06, "Solid cells are a rank's own. Pale cells are its halo, in the color of their owner.", ha="center"
    )
    save(figure, "halos.svg")


def speed():
    rows = re.findall(
        r"^\| (.+?) \| (.+?) \| (\d+\.\d+) \|$", (HERE.parents[1] / "README.md").read_text(), re.MULTILINE
    )
    figure, axes = plt.subplots(figsize=(5, 0.5 * len(rows)))
    ratios = np.array([float(ratio) for *_, ratio in rows])
    labels = [f"{what}\nagainst {peer}".replace("`", "") for what, peer, _ in rows]
    axes.bar_label(
        axes.barh(labels, ratios, 0.6, color=np.where(ratios < 1, COLORS[1], COLORS[0])),
        fmt="%.2f",
        padding=7,
        backgroundcolor="white",
    )
    axes.axvline(1, color="#555555", linewidth=1, zorder=0)
    axes.set(xlabel="Shoal's speed over the peer's")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    save(figure, "speed.svg")


if __name__ == "__main__":
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "shoal"}
    passes()
    halos()
    speed()
