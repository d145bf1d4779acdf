"""DaCe passes and transformations. Apply a pass with ``SomePass().apply_pass(sdfg, {})``."""

from transforms.fusion.fold_constants import FoldConstants
from transforms.fusion.fold_scales import FoldScales
from transforms.fusion.fuse_elementwise import FuseElementwise
from transforms.fusion.fuse_epilogues import FuseEpilogues
from transforms.fusion.merge_products import MergeProducts
from transforms.layout.channels_last import ChannelsLast
from transforms.layout.lay_out_matrices import LayOutMatrices
from transforms.layout.lower_precision import LowerPrecision
from transforms.layout.pack_patches import PackPatches
from transforms.lifting.bound_temporaries import BoundTemporaries
from transforms.lifting.call_libraries import CallLibraries
from transforms.lifting.passes import FuseStatements, LiftStatements, ParallelizeLoops
from transforms.lifting.persistent_loops import PersistentLoops
from transforms.lifting.split_reductions import SplitReductions
from transforms.multidevice import GPUMultiTransformMap, LowerMultidevice, infer_multidevice, validate_multidevice
from transforms.multidevice.overlap import OverlapTransfers
from transforms.patterns.activations import RecognizeActivations
from transforms.patterns.attention import RecognizeAttention
from transforms.patterns.norms import RecognizeNorms
from transforms.placement.expand_stages import ExpandStages
from transforms.placement.make_views import MakeViews
from transforms.placement.offload import Offload
from transforms.placement.plan_memory import PlanMemory
from transforms.placement.select_expansions import SelectExpansions
from transforms.placement.sequence import Sequence
from transforms.sharding import Shard
from transforms.splitting.split import SplitStatements

__all__ = [
    "BoundTemporaries",
    "CallLibraries",
    "ChannelsLast",
    "ExpandStages",
    "FoldConstants",
    "FoldScales",
    "FuseElementwise",
    "FuseEpilogues",
    "FuseStatements",
    "GPUMultiTransformMap",
    "LayOutMatrices",
    "LiftStatements",
    "LowerMultidevice",
    "LowerPrecision",
    "MakeViews",
    "MergeProducts",
    "Offload",
    "OverlapTransfers",
    "PackPatches",
    "ParallelizeLoops",
    "PersistentLoops",
    "PlanMemory",
    "RecognizeActivations",
    "RecognizeAttention",
    "RecognizeNorms",
    "SelectExpansions",
    "Sequence",
    "Shard",
    "SplitReductions",
    "SplitStatements",
    "infer_multidevice",
    "validate_multidevice",
]
