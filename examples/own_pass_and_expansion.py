"""Adds an expansion to a library node, and a pass that chooses it, to the pipeline."""

import dace
import numpy as np

import shoal
import transforms
from libnodes import Gemm
from libnodes.operator import Expansion
from sdfg_frontend.sample import residual_network


@dace.library.expansion
class ExpandGemmInDouble(Expansion):
    """A product with a bias on the CPU, summed in float64."""

    environments = []

    @classmethod
    def obstacle(cls, node, state):
        operands = node.operands(state)
        is_plain = operands.keys() == {"_x", "_w", "_bias", "_y"} and node.activation == "none"
        if node.on_gpu(state) or not is_plain or any(len(operand.shape) > 2 for operand in operands.values()):
            return "it takes only two matrices and a bias, on the CPU"
        return None

    @classmethod
    def expansion(cls, node, state, sdfg):
        x, w, bias, y = (node.operands(state)[name] for name in ("_x", "_w", "_bias", "_y"))
        code = f"""
            for (int64_t m = 0; m < {y.shape[0]}; ++m)
              for (int64_t n = 0; n < {y.shape[1]}; ++n) {{
                double sum = _bias[n * {bias.strides[0]}];
                for (int64_t k = 0; k < {x.shape[1]}; ++k)
                  sum += double(_x[m * {x.strides[0]} + k * {x.strides[1]}]) *
                         _w[k * {w.strides[0]} + n * {w.strides[1]}];
                _y[m * {y.strides[0]} + n * {y.strides[1]}] = sum;
              }}"""
        return dace.nodes.Tasklet(node.label, node.in_connectors, node.out_connectors, code, dace.Language.CPP)


class ExactLogits(dace.transformation.Pass):
    """Gives that expansion to the products that write an output."""

    def apply_pass(self, sdfg, pipeline_results):
        for node, state in sdfg.all_nodes_recursive():
            if isinstance(node, Gemm) and not state.out_edges(node)[0].dst.desc(sdfg).transient:
                node.implementation = "double"


def with_exact_logits(passes):
    at = next(n for n, step in enumerate(passes) if isinstance(step, transforms.SelectExpansions))
    return [*passes[:at], ExactLogits(), *passes[at:]]


Gemm.register_implementation("double", ExpandGemmInDouble)

model, inputs = residual_network()[0], {"images": np.random.default_rng(0).standard_normal((2, 3, 32, 32), np.float32)}
with shoal.compile(model, devices="cpu", passes=with_exact_logits) as own, shoal.compile(model, devices="cpu") as usual:
    np.testing.assert_allclose(own.run(inputs)["logits"], usual.run(inputs)["logits"], atol=1e-5)
    print([node.implementation for node, _ in own.sdfg.all_nodes_recursive() if isinstance(node, Gemm)])
