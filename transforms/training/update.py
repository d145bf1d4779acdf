"""The end of a training step: the gradient's norm, and the optimizer.

A step never overwrites its state. It reads the vector ``v`` and writes ``next_v``, and its caller decides which counts.
"""

from collections.abc import Callable, Mapping, Sequence

import dace

from libnodes import Compute, expression
from libnodes.dataflow import Appender, operand
from libnodes.expression import Expr, call, cast, index, select
from libnodes.formulas import sizes
from libnodes.formulas.space import Operand, output_axes, reduction_axes
from transforms.training.program import blocks_of

WEIGHTS, GRADIENTS, SETTINGS, REPORT = "weights", "gradients", "settings", "report"
#: The squares of so many elements are summed first, since one long sum would leave most of a device idle.
_RUN = 4096


#: Gives an element of the next weights and of each next moment, from the old ones, the gradient and the settings.
Rule = Callable[[Mapping[str, Expr], Expr, Callable[[str], Expr]], Mapping[str, Expr]]


def add_update(sdfg: dace.SDFG, loss: str, moments: Sequence[str], rule: Rule, settings: Sequence[str]) -> None:
    """Adds the arguments ``settings`` and ``report``, a vector for each of ``moments``, and the next vectors.

    ``settings`` holds a float64 for each of those names, and then the largest norm that is left unclipped.
    ``report`` gets the loss and the gradient's norm.
    """
    out, gradients = Appender(blocks_of(sdfg)[-1]), operand(sdfg, GRADIENTS)
    out.next_state()
    (count,), dtype, (i,), (r,) = gradients.shape, gradients.dtype, output_axes(1), reduction_axes(1)

    def computed(name: str, length: sizes.Size, body: Expr, origin: str, transient: bool = True) -> Operand:
        vector = out.array(name, [length], body.dtype, transient)
        out.write(*Compute.over_arrays(body, origin), vector.connector)
        return vector

    whole_runs = count // _RUN
    run = _squares(gradients[(i * _RUN + r,)], {r: min(_RUN, whole_runs * _RUN)})
    runs = computed("squares", max(whole_runs, 1), run, "norm")
    rest = cast(_squares(gradients[(whole_runs * _RUN + r,)], {r: count % _RUN}), "float64")
    total = expression.reduce("add", {r: runs.shape[0]}, cast(runs[(r,)], "float64")) + rest
    norm = computed("norm", 1, call("sqrt", total), "norm")[(0,)]
    sdfg.arrays[loss].transient = True
    computed(REPORT, 2, select(index(i) < 1, cast(operand(sdfg, loss)[(0,)], "float64"), norm), "loss", transient=False)

    given = out.array(SETTINGS, [len(settings) + 1], "float64", transient=False)
    scale = computed("clipping", 1, cast(call("min", given[(len(settings),)] / (norm + 1e-6), 1), dtype), "clipping")
    for name in moments:
        out.array(name, [count], dtype, transient=False)
    names = [WEIGHTS, *moments]
    old = {name: operand(sdfg, name)[(i,)] for name in names}
    new = rule(old, gradients[(i,)] * scale[(0,)], lambda name: cast(given[(settings.index(name),)], dtype))
    written: dict[Expr, Expr] = {}
    for name in reversed(names):
        vector = computed(f"next_{name}", count, expression.replaced(new[name], written), "optimizer", transient=False)
        written[new[name]] = vector[(i,)]


def _squares(element: Expr, axes: Mapping[sizes.Size, sizes.Size]) -> Expr:
    return expression.reduce("add", axes, element * element)
