"""What ``shoal check`` compares with. Neither shares any code with Shoal's lowerings."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from libnodes.errors import InputError, MachineError

NAMES = ("numpy", "onnxruntime")
#: ONNX's evaluator gives many operators only their recent meaning, so older models are first converted to this opset.
_RECENT_OPSET = 21


class LRN(OpRun):
    """ONNX's own takes the batch size for the number of channels."""

    def _run(self, x: np.ndarray, alpha: float, beta: float, bias: float, size: int) -> tuple[np.ndarray]:
        squares = np.pad(x * x, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
        total = sum(squares[:, n : n + x.shape[1]] for n in range(size))
        return ((x / (bias + alpha / size * total) ** beta).astype(x.dtype),)


def values(reference: str, model: onnx.ModelProto, inputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Every tensor of one run, by name."""
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            found = (_numpy if reference == "numpy" else _onnx_runtime)(model, dict(inputs))
    except MachineError:
        raise
    except Exception as error:  # both report what they lack with many kinds of exception
        reason = str(error.__cause__ or error).partition("\n")[0][:300]
        raise InputError(f"The reference {reference!r} cannot run this model: {reason}. Choose another one.") from error
    return {name: np.asarray(v) if isinstance(v, np.generic) else v for name, v in {**inputs, **found}.items()}


def _numpy(model: onnx.ModelProto, inputs: dict[str, np.ndarray]) -> dict[str, Any]:
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), _RECENT_OPSET)
    if opset < _RECENT_OPSET and not model.functions:  # the converter would drop those
        try:
            model = onnx.version_converter.convert_version(model, _RECENT_OPSET)
        except Exception:
            if opset < 13:  # where Softmax, among others, meant something else
                raise
    return ReferenceEvaluator(model, new_ops=[LRN]).run(None, inputs, intermediate=True)  # type: ignore[return-value]


def _onnx_runtime(model: onnx.ModelProto, inputs: dict[str, np.ndarray]) -> dict[str, Any]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError as error:
        raise MachineError("ONNX Runtime is not installed. Run `pip install onnxruntime`.") from error
    onnxruntime.disable_telemetry_events()
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    given = {"", *(output.name for output in model.graph.output)}
    exposed.graph.output.extend(
        onnx.ValueInfoProto(name=n) for node in model.graph.node for n in node.output if n not in given
    )
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(exposed.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))
