"""ONNX to SDFG: loading, symbolic shapes, and one lowering for each operator."""

from sdfg_frontend import operators  # noqa: F401  (which registers the lowerings)
from sdfg_frontend.importing.importer import import_onnx
from sdfg_frontend.importing.registry import lowering
from sdfg_frontend.model import Model

__all__ = ["Model", "import_onnx", "lowering"]
