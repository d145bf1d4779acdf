"""A size has one value, in Python and wherever generated code computes it, and a layout depends on no guess."""

import copy
import itertools
import random

import dace
import numpy as np
import pytest
import sympy
from dace import symbolic

import shoal
from libnodes import Compute, dataflow, expression
from libnodes.codegen.bounds import last_index
from libnodes.formulas import sizes
from transforms.dace_faults import code_generation

A, B = sizes.symbol("a"), sizes.symbol("b")
OPERATIONS = [
    (lambda x, y: x + y, lambda x, y: x + y),
    (lambda x, y: x - 2 * y, lambda x, y: x - 2 * y),
    (sizes.floor_div, lambda x, y: x // y if y else 0),
    (symbolic.int_ceil, lambda x, y: -(-x // y) if y else 0),
    (lambda x, y: sympy.ceiling((x - y) / 3), lambda x, y: -((y - x) // 3)),
    (lambda x, y: sympy.floor((x - y) / 4), lambda x, y: (x - y) // 4),
    (lambda x, y: sympy.Mod(x - y, 5), lambda x, y: (x - y) % 5),
    (sizes.maximum, max),
    (sizes.minimum, min),
]


def drawn(rng, depth):
    """A size, and a function of Python integers that gives its value."""
    if not depth:
        shift, pick = rng.randint(-4, 2), rng.randrange(2)
        return (A, B)[pick] + shift, lambda *values: values[pick] + shift
    (x, of_x), (y, of_y) = drawn(rng, depth - 1), drawn(rng, rng.randrange(depth))
    make, compute = rng.choice(OPERATIONS[:2] + OPERATIONS[4:] if x == y or y == 0 else OPERATIONS)
    return make(sympy.sympify(x), y), lambda *values: compute(of_x(*values), of_y(*values))


def program_of(formulas):
    """Computes each formula in four ways: in an operator, on an edge, as a map's bound and in a memlet."""
    sdfg = dace.SDFG("sizes")
    for name in "ab":
        sdfg.add_symbol(name, dace.int64)
    sdfg.add_array("found", [len(formulas), 4], dace.int64)
    sdfg.add_array("numbers", [201], dace.int64)
    state = sdfg.add_state()
    for n, size in enumerate(formulas):
        state = sdfg.add_state_after(state, assignments={f"s{n}": str(sizes.with_integer_divisions(size))})
        node = Compute(expression.index(size))
        dataflow.add_operator(state, node, {}, state.add_access("found"))
        node.edges(state)["_y"].data = dace.Memlet(f"found[{n}, 0]")
        near = sympy.Min(sympy.Max(size, -100), 100) + 100
        read = {"x": dace.Memlet(data="numbers", subset=dace.subsets.Range.from_indices([near]))}
        for way, (last, inputs, code) in enumerate([(0, {}, f"s{n}"), (last_index(near), {}, "1"), (0, read, "x")], 1):
            state = sdfg.add_state_after(state)
            written = {"y": dace.Memlet(f"found[{n}, {way}]", wcr="lambda p, q: p + q")}
            span = {"i": dace.subsets.Range([(0, last, 1)])}
            state.add_mapped_tasklet(f"way{way}", span, inputs, f"y = {code}", written, external_edges=True)
    return sdfg


def test_python_and_generated_code_give_a_size_the_same_value(device):
    rng = random.Random(0)
    formulas = [pair for pair in (drawn(rng, 2) for _ in range(16)) if not sizes.is_static(pair[0])]
    formulas += [(sizes.floor_div(-A, 4), lambda a, b: -a // 4), (sizes.maximum(B, 0 * A + 3), lambda a, b: max(b, 3))]
    formulas += [(sizes.floor_div((2 * A - 2 * B) * (A + 1), 2), lambda a, b: (a - b) * (a + 1))]
    with shoal.compile(program_of([size for size, _ in formulas]), devices=device) as program:
        for a, b in itertools.product([0, 1, 2, 3, 7, 13], [0, 1, 2, 4, 9, 2**32 + 1]):
            found = np.zeros((len(formulas), 4), np.int64)
            program(found=found, numbers=np.arange(201), a=a, b=b)
            for (size, compute), row in zip(formulas, found.tolist(), strict=True):
                value = compute(a, b)
                assert sizes.evaluate(size, {"a": a, "b": b}) == value, (size, a, b)
                assert row == [value, value, *[min(max(value, -100), 100) + 100] * 2], (size, a, b)


def test_dace_still_needs_its_sizes_printed_for_it_and_is_left_as_it_was():
    shoal.compile(program_of([sizes.floor_div(-A, 4)]), devices="cpu").close()
    assert symbolic.symstr(sizes.floor_div(-A, 4), cpp_mode=True) == "(((-a) / (4)))"


def test_dace_still_writes_its_own_placement_of_arrays_and_shoal_leaves_it_out():
    sdfg = program_of([A + 1])
    sdfg.arrays["numbers"].transient, sdfg.arrays["numbers"].lifetime = True, dace.AllocationLifetime.External
    assert "set_external_memory" not in code_generation.generate_code(copy.deepcopy(sdfg))[0].code
    assert "set_external_memory" in sdfg.generate_code()[0].code


RANK, RANKS = sizes.symbol("__rank"), sizes.symbol("num_ranks")
SHARE = sizes.maximum(sizes.floor_div(4 * RANK + 4, RANKS) - sizes.floor_div(4 * RANK, RANKS), 0)


@pytest.mark.parametrize(
    "shape",
    [
        (2, SHARE, 3),
        (A - B, 5000, A + 1),
        (sizes.minimum(A, 1), 2, 2 * A + 2),
        (A, A, 7),
        (sizes.floor_div(A, 9999), B, 2),
    ],
    ids=str,
)
def test_the_order_of_a_gapless_array_is_found_from_its_strides(shape):
    for order in itertools.permutations(range(len(shape))):
        strides = sizes.dense_strides(shape, order)
        assert sizes.memory_order(strides) == sizes.memory_order(list(map(sympy.expand, strides))) == list(order)
