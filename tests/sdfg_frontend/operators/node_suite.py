"""ONNX's node tests, as far as they use only tensors of bool, 8 to 64-bit integers and 16 to 64-bit floats."""

import functools
import re
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import shoal
from tests.sdfg_frontend.batches import Batch

_PLAIN = ("BOOL", "FLOAT16", "FLOAT", "DOUBLE", *(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)))

#: The cases that do not pass: a pattern for their names, and why. Each is refused with the words that follow.
REFUSED = {
    "test_image_decoder_.*": ("decoding JPEG and the like is no work for a compiler", "ImageDecoder"),
    "test_tfidfvectorizer_.*": ("a text feature of classical machine learning", "TfIdfVectorizer"),
    "test_ai_onnx_ml_.*": ("classical machine learning, in the domain ai.onnx.ml", "ai.onnx.ml"),
    "test_(adagrad|adam|momentum|nesterov_momentum).*": ("optimizers, for training", "ai.onnx.preview.training"),
    "test_dequantize_?packed.*": ("GGUF's block formats are not implemented", "DequantizePacked"),
}
#: These run, and give the right values, which differ from those that the suite expects. Why, for each.
DISPUTED = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "the suite counts positions beyond the padding, unlike its other cases and ONNX Runtime"
    ),
    "test_dft_inverse(_opset19)?": "the suite expects a rounding error of 1.9e-7, to within 1e-7, in place of 0",
    "test_attention_4d_causal_fp16_expanded": "2 of 192 values are two float16 steps from what NumPy's rounding gave",
}
#: What onnx 1.24 corrected in the suite: these cases of earlier releases are left out.
CORRECTED = ("test_maxunpool_export_with_output_shape",) * (tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24))
#: These run, but their expected values are those of one particular generator.
RANDOM = "test_bernoulli.*|test_training_dropout(_default)?(_mask)?"


@functools.cache
def cases():
    codes = {onnx.TensorProto.DataType.Value(name) for name in _PLAIN}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some cases overflow on purpose
        found = load_model_tests(kind="node")
    return [
        case
        for case in sorted(found, key=lambda case: case.name)
        if case.name not in CORRECTED
        and all(
            value.type.tensor_type.elem_type in codes for value in (*case.model.graph.input, *case.model.graph.output)
        )
    ]


def refusal(case):
    """The words with which the case is refused, if it is."""
    return next((words for pattern, (_, words) in REFUSED.items() if re.fullmatch(pattern, case.name)), None)


def is_random(case):
    return re.fullmatch(RANDOM, case.name) is not None


def is_disputed(case):
    return any(re.fullmatch(pattern, case.name) for pattern in DISPUTED)


def arrays(values):
    return [onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values]


def failures(chosen, device):
    """Runs the cases in one program, and says what went wrong in which. Halves them to find one that does not build."""
    try:
        feeds = [
            dict(zip((v.name for v in c.model.graph.input), arrays(c.data_sets[0][0]), strict=True)) for c in chosen
        ]
        results = Batch([case.model for case in chosen], device).run(feeds)
    except shoal.Error as error:
        if len(chosen) == 1:
            return {chosen[0].name: str(error)}
        return failures(chosen[: len(chosen) // 2], device) | failures(chosen[len(chosen) // 2 :], device)
    found = {}
    for case, outputs in zip(chosen, results, strict=True):
        ((_, expected),) = case.data_sets
        try:
            if is_random(case):
                assert [(a.shape, a.dtype) for a in outputs.values()] == [(a.shape, a.dtype) for a in arrays(expected)]
            else:
                Runner.assert_similar_outputs(arrays(expected), list(outputs.values()), case.rtol, case.atol)
        except AssertionError as error:
            found[case.name] = str(error)
    return found
