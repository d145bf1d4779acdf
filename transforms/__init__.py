"""DaCe passes and transformations. Apply a pass with ``SomePass().apply_pass(sdfg, {})``."""

from transforms.channels_last import ChannelsLast
from transforms.expand_stages import ExpandStages
from transforms.fold_constants import FoldConstants
from transforms.fold_scales import FoldScales
from transforms.fuse_elementwise import FuseElementwise
from transforms.fuse_epilogues import FuseEpilogues
from transforms.lay_out_matrices import LayOutMatrices
from transforms.lower_precision import LowerPrecision
from transforms.make_views import MakeViews
from transforms.merge_products import MergeProducts
from transforms.multidevice import GPUMultiTransformMap, LowerMultidevice, infer_multidevice, validate_multidevice
from transforms.offload import Offload
from transforms.pack_patches import PackPatches
from transforms.plan_memory import PlanMemory
from transforms.recognize_activations import RecognizeActivations
from transforms.recognize_attention import RecognizeAttention
from transforms.recognize_norms import RecognizeNorms
from transforms.select_expansions import SelectExpansions
from transforms.sequence import Sequence
from transforms.sharding import Shard

__all__ = [
    "ChannelsLast",
    "ExpandStages",
    "FoldConstants",
    "FoldScales",
    "FuseElementwise",
    "FuseEpilogues",
    "GPUMultiTransformMap",
    "LayOutMatrices",
    "LowerMultidevice",
    "LowerPrecision",
    "MakeViews",
    "MergeProducts",
    "Offload",
    "PackPatches",
    "PlanMemory",
    "RecognizeActivations",
    "RecognizeAttention",
    "RecognizeNorms",
    "SelectExpansions",
    "Sequence",
    "Shard",
    "infer_multidevice",
    "validate_multidevice",
]
