"""Many devices: the ``GPU_Multidevice`` schedule, the transformation that introduces it, and its lowering."""

from transforms.multidevice.inference import infer_multidevice
from transforms.multidevice.lowering import LowerMultidevice
from transforms.multidevice.tiling import GPUMultiTransformMap
from transforms.multidevice.validation import validate_multidevice

__all__ = ["GPUMultiTransformMap", "LowerMultidevice", "infer_multidevice", "validate_multidevice"]
