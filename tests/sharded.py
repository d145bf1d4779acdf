"""Small networks to shard over ranks, and what a compiled program's ranks really do."""

import numpy as np

from libnodes import Operator
from libnodes.collectives import Collective
from libnodes.formulas import sizes
from libnodes.formulas.space import RESULT
from tests.models import parse, randoms
from transforms.sharding.network import count_flops


def named(model):
    """Names each node after its first output."""
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def transformer(layers=2, width=48, heads=4):
    """``ids`` and ``mask`` (batch, tokens) to ``y``, through an embedding and encoder layers."""
    shapes, lines = {"table": (50, width)}, ["h0 = Gather(table, ids)", "bias = Unsqueeze(mask, middle)"]
    for n in range(layers):
        shapes |= {f"{w}{n}": (width, width) for w in ("wq", "wk", "wv", "wo")}
        shapes |= {f"up{n}": (width, 4 * width), f"down{n}": (4 * width, width), f"b{n}": (width,), f"g{n}": (width,)}
        for name, order in (("q", "0, 2, 1, 3"), ("k", "0, 2, 3, 1"), ("v", "0, 2, 1, 3")):
            lines.append(f"{name}{n} = MatMul(h{n}, w{name}{n})  {name}h{n} = Reshape({name}{n}, by_head)")
            lines.append(f"{name}t{n} = Transpose <perm = [{order}]> ({name}h{n})")
        lines.append(f"""
            s{n} = MatMul(qt{n}, kt{n})  m{n} = Add(s{n}, bias)  p{n} = Softmax(m{n})  a{n} = MatMul(p{n}, vt{n})
            at{n} = Transpose <perm = [0, 2, 1, 3]> (a{n})  j{n} = Reshape(at{n}, joined)  o{n} = MatMul(j{n}, wo{n})
            r{n} = Add(o{n}, h{n})  l{n} = LayerNormalization(r{n}, g{n})  u{n} = MatMul(l{n}, up{n})
            e{n} = Relu(u{n})  d{n} = MatMul(e{n}, down{n})  db{n} = Add(d{n}, b{n})  t{n} = Add(db{n}, l{n})
            h{n + 1} = LayerNormalization(t{n}, g{n})""")
    weights = {name: value / np.float32(np.sqrt(width)) for name, value in randoms(0, **shapes).items()}
    weights |= {"middle": [1, 2], "by_head": [0, 0, heads, width // heads], "joined": [0, 0, width]}
    head = f"(int64[batch, tokens] ids, float[batch, tokens] mask) => (float[batch, tokens, {width}] h{layers})"
    return named(parse(f"{head} {{ {' '.join(lines)} }}", **weights))


def tokens(batch, length=5, names=("ids", "mask")):
    random = np.random.default_rng(batch)
    mask = np.where(np.arange(length) < random.integers(1, length + 1, (batch, 1)), 0, -1e4).astype(np.float32)
    return dict(zip(names, (random.integers(0, 50, (batch, length)), mask), strict=True))


def flops_by_rank(program, ranks, **open_sizes):
    """From the graph that the ranks run, not from the plan."""
    totals, micro_batches = [0] * ranks, program.plan.micro_batches
    for node, state in program.sdfg.all_nodes_recursive():
        if isinstance(node, Operator):
            count = count_flops(node.formula(state), node.operands(state)[RESULT].shape)
            guard = getattr(state.parent_graph.parent_graph, "branches", None)
            for rank in range(ranks):
                values = {"__rank": rank, **{f"n_{name}": size for name, size in open_sizes.items()}}
                if not guard or eval(guard[0][0].as_string, {"Mod": np.mod}, values):
                    totals[rank] += int(sizes.evaluate(count, values)) * micro_batches
    return np.array(totals)


def weight_bytes_by_rank(program):
    """The size of the file that each rank loads."""
    build = program._latest().build
    return np.array([(build.folder / part.weights_file).stat().st_size for part in build.parts])


def allreduces(program):
    return sum(isinstance(node, Collective) for node, _ in program.sdfg.all_nodes_recursive())
