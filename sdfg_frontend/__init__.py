"""ONNX to SDFG: loading, symbolic shapes, and one lowering for each operator."""

from sdfg_frontend.importer import import_onnx
from sdfg_frontend.model import Model
from sdfg_frontend.registry import lowering

__all__ = ["Model", "import_onnx", "lowering"]
