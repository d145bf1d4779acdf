"""Faults of other systems with negative indices, steps and axes, and with meanings that depend on the opset."""

import itertools

import numpy as np

from tests.sdfg_frontend.cases import Constant, check, floats, node, normal

FAR = 2**63 - 1


def test_slices(device):
    x = np.arange(10)
    cases = [node("Slice", x, *map(Constant, ([9], [0], [0], [-3]))).gives([9, 6, 3])]
    bounds = [(-1, -FAR - 1, -1), (FAR, -11, -4), (-3, FAR, 1), (-20, 20, 7), (3, 3, 1), (5, 2, 1), (2, 5, -1)]
    bounds += [(1, -1, FAR), (-2, 0, -FAR - 1), (0, -FAR, -1)]
    for (start, end, step), is_open in itertools.product(bounds, (False, True)):
        constants = map(Constant, ([start], [end], [-1], [step]))
        cases.append(node("Slice", x, *constants, is_open=is_open).gives(x[start:end:step]))
    # Unlike Python, ONNX moves a start before the front onto the first element.
    cases.append(node("Slice", x, *map(Constant, ([-20], [-30], [0], [-1]))).gives([0]))
    cases.append(node("Slice", normal(3, 4, 5), *map(np.array, ([-1, 1], [-9, 9], [-1, 0], [-2, 1]))))
    check(cases, device)


def test_negative_indices_and_axes(device):
    x, places = normal(3, 4, 5), np.array([[[-1, 0], [2, -4]], [[-2, 3], [0, 1]]])
    cases = [
        node("Gather", x, places, axis=-2, is_open=True),
        node("Gather", x, Constant(-1), axis=-1, is_open=True),
        node("GatherElements", x, places.astype(np.int32), axis=-2),
        node("GatherND", x, np.array([[-1, -4], [-3, 2]])),
        node("GatherND", x, np.array([[-1], [-4], [2]]), batch_dims=1),
        node("ScatterElements", x, places, normal(2, 2, 2), axis=-2, is_open=True),
        node("ScatterND", x, np.array([[-1, -4], [2, 0]]), normal(2, 5), reduction="mul"),
        node("OneHot", np.array([-1, 2, -4, 9]), Constant(3), Constant([0, 1], "f"), axis=-2),
        node("Pad", x, Constant([-1, 2, 1, -2]), None, Constant([-1, -3]), mode="edge"),
        node("Pad", x, Constant([0, 3, -1, 0, 1, 2]), mode="reflect", is_open=True),
        node("Trilu", x, np.array(-1), upper=0),
        node("Range", np.array(5), np.array(-3), np.array(-3)),
        node("Split", x, Constant([1, 3]), axis=-2, outputs=2),
        node("Concat", x, x[:, :1], axis=-2, is_open=True),
        node("Flatten", x, axis=-1),
        node("Unsqueeze", x, Constant([-1, 0, -3])),
        node("Reshape", x, Constant([0, -1, 2]), is_open=True),
        node("CumSum", x, Constant(-2), reverse=1, exclusive=1, is_open=True),
        node("TopK", x, Constant([2]), axis=-3, largest=0, outputs=2, is_open=True),
        node("ArgMin", x, axis=-2, keepdims=0),
        node("ReduceProd", x, Constant([-1, -3])),
        node("Compress", x, np.array([True, False, True]), axis=-2),
        node("Shape", x, start=-2, end=-1, is_open=True),
    ]
    check(cases, device)


def test_the_meaning_follows_the_opset(device):
    zeros, x, image = np.zeros((2, 3, 4), "f"), normal(2, 3, 4), normal(1, 2, 5, 6)
    cases = [
        node("Softmax", zeros, axis=1, opset=11).gives(zeros + 1 / 12),
        node("Softmax", zeros, axis=1, opset=13).gives(zeros + 1 / 3),
        node("OneHot", np.array([-1]), Constant(2), Constant([0, 1]), opset=9).gives([[0, 0]]),
        node("OneHot", np.array([-1]), Constant(2), Constant([0, 1]), opset=11).gives([[0, 1]]),
        node("Dropout", x, opset=7, outputs=2).gives(x, np.ones_like(x)),
        node("Dropout", x, opset=10, outputs=2).gives(x, np.ones_like(x, bool)),
        node("Clip", x, opset=7, min=-0.5),
        node("Clip", x, None, Constant(0.5, "f"), opset=11),
        node("Pad", x, opset=7, pads=[0, 1, 0, 0, 0, 2], value=3.0),
        node("Slice", x, opset=9, starts=[1], ends=[-1], axes=[2]),
        node("Split", x, opset=11, split=[1, 2], axis=1, outputs=2),
        node("Split", x, opset=18, num_outputs=2, axis=1, outputs=2),
        node("TopK", x, opset=9, k=2, outputs=2),
        node("Squeeze", x[:1], opset=11, axes=[0]),
        node("ReduceSum", x, opset=11, axes=[1]),
        node("ReduceSum", x, opset=13, noop_with_empty_axes=1),
        node("ReduceMax", x, opset=13),
        node("Upsample", image, opset=7, scales=[1.0, 1.0, 2.0, 1.5], mode="linear"),
        node("Upsample", image, Constant([1, 1, 2, 3], "f"), opset=9),
        node("GroupNormalization", image.reshape(1, 4, 15), normal(2), normal(2, seed=1), num_groups=2, opset=18),
        node("GroupNormalization", image.reshape(1, 4, 15), normal(4), normal(4, seed=1), num_groups=2, opset=21),
        node("BatchNormalization", x, *(np.abs(normal(3, 4, seed=n)) for n in range(4)), spatial=0, opset=7),
        node("GridSample", image, normal(1, 3, 3, 2), mode="bicubic", opset=16),
    ]
    cases += [node(op, x, opset=opset) for op in ("Softmax", "LogSoftmax", "Hardmax") for opset in (11, 13)]
    for mode, scale in itertools.product(("nearest", "linear"), (0.6, 1.7)):
        scales = Constant([1, 1, scale, scale], "f")
        cases += [
            node("Resize", image, scales, opset=10, mode=mode),
            node("Resize", image, None, scales, opset=13, mode=mode),
        ]
    regions = floats([[0.5, 1, 4, 3.5], [2, 2, 2.2, 2.1]])
    cases += [node("RoiAlign", image, regions, np.array([0, 0]), output_width=2, opset=opset) for opset in (10, 16)]
    cases += [node("DFT", normal(2, 3, 4, 1), opset=opset) for opset in (17, 20)]
    check(cases, device)
