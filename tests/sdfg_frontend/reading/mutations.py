"""Damages valid models at random. `python -m tests.sdfg_frontend.reading.mutations FIRST STOP` tries those seeds."""

import random
import resource
import sys
import warnings

import numpy as np
import onnx

import shoal
from sdfg_frontend import import_onnx
from shoal._tools.inputs import completed
from tests.models import parse, passes_for, randoms

CONVOLUTIONS = """(float[n, 2, 6, 6] x) => (float[n, 3] y) {
    c = Conv <pads = [1, 1, 1, 1], strides = [1, 1], group = 1> (x, filters)
    b = BatchNormalization <epsilon = 0.5> (c, ones, ones, ones, ones)
    r = Relu(b)
    p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r)
    padded = Pad <mode = "reflect"> (p, pads)
    flat = Reshape(padded, shape)
    y = Gemm <transB = 1> (flat, w)
}"""
INDICES = """(int64[n, 4] tokens, bool flag) => (float[n, 2, 6] y, int64[n, 2, 1] z) {
    e = Gather <axis = 0> (table, tokens)
    normal = LayerNormalization <axis = -1> (e, scale)
    t = Transpose <perm = [0, 2, 1]> (normal)
    scores = MatMul(normal, t)
    weights = Softmax <axis = 2> (scores)
    part = Slice(weights, starts, ends, axes)
    joined = Concat <axis = 2> (part, part)
    y = If (flag) <then_branch = a () => (float u) { u = Neg(joined) },
                   else_branch = b () => (float v) { v = Abs(joined) }>
    top, z = TopK <axis = -1> (joined, k)
}"""
MODELS = [
    parse(
        CONVOLUTIONS,
        **randoms(0, filters=(2, 2, 3, 3), w=(3, 24)),
        ones=np.float32([1, 1]),
        pads=[0] * 7 + [1],
        shape=[-1, 24],
    ),
    parse(INDICES, **randoms(0, table=(5, 8), scale=8), starts=[1, 0], ends=[3, 3], axes=[1, 2], k=[1]),
]
NUMBERS = [-(2**63), -7, -1, 0, 1, 2, 3, 9, 2**31, 2**40, 2**63 - 1]


def _fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for part in value if field.is_repeated else [value]:
                yield from _fields(part)


def mutated(seed):
    rng, model = random.Random(seed), onnx.ModelProto()
    model.CopyFrom(rng.choice(MODELS))
    if seed % 3 == 0:
        content = bytearray(model.SerializeToString())
        content[rng.randrange(len(content))] = rng.randrange(256)
        return bytes(content)
    message, field = rng.choice(list(_fields(model)))
    value = getattr(message, field.name)
    names = [name for node in model.graph.node for name in (*node.input, node.op_type)]
    if field.name == "raw_data" and message.data_type == onnx.TensorProto.INT64:
        numbers = np.frombuffer(value, np.int64).copy()
        numbers[rng.randrange(len(numbers))] = rng.choice(NUMBERS)
        message.raw_data = numbers.tobytes()
    elif isinstance(value, bytes | float) or field.message_type or field.enum_type or rng.random() < 0.15:
        value.pop(rng.randrange(len(value))) if field.is_repeated else message.ClearField(field.name)
    else:
        fitting = [n for n in NUMBERS if field.type == field.TYPE_INT64 or abs(n) < 2**31]
        new = rng.choice(["", *names] if field.type == field.TYPE_STRING else fitting)
        value.__setitem__(rng.randrange(len(value)), new) if field.is_repeated else setattr(message, field.name, new)
    return model.SerializeToString()


def attempt(seed, runs):
    """Whether the model got through. Anything but a clear error is raised."""
    try:
        if runs:
            with shoal.compile(mutated(seed), devices="cpu") as program:
                program.run(completed({}, program.inputs, None, seed))
        else:
            model = import_onnx(mutated(seed))
            for step in passes_for(model):
                step.apply_pass(model.sdfg, {})
    except shoal.Error as error:
        if "Compiling the program failed" in str(error):
            raise
        return False
    return True


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
    warnings.simplefilter("ignore")
    survivors = []
    for seed in range(*map(int, sys.argv[1:3])):
        print(seed, file=sys.stderr)
        survivors += [seed] * attempt(seed, runs=False)
    print(len(survivors), sum(attempt(seed, runs=True) for seed in survivors[::8]))
