"""ONNX to SDFG: loading, symbolic shapes, and one lowering for each operator."""

from typing import TYPE_CHECKING, Any

from sdfg_frontend.model import Model

__all__ = ["Model", "import_onnx", "lowering"]

if TYPE_CHECKING:
    from sdfg_frontend.importing.importer import import_onnx
    from sdfg_frontend.importing.registry import lowering
else:

    def __getattr__(name: str) -> Any:
        """A saved program needs no ONNX, so that is imported late. Shoal's own lowerings precede the user's."""
        if name not in __all__:
            raise AttributeError(f"module 'sdfg_frontend' has no attribute {name!r}")
        from sdfg_frontend.importing import importer, registry

        return importer.import_onnx if name == "import_onnx" else registry.lowering
