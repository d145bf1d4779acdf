"""DaCe passes and transformations. Apply a pass with ``SomePass().apply_pass(sdfg, {})``."""

from transforms.channels_last import ChannelsLast
from transforms.fold_constants import FoldConstants
from transforms.fold_scales import FoldScales
from transforms.fuse_elementwise import FuseElementwise
from transforms.fuse_epilogues import FuseEpilogues
from transforms.lower_precision import LowerPrecision
from transforms.make_views import MakeViews
from transforms.offload import Offload
from transforms.plan_memory import PlanMemory
from transforms.select_expansions import SelectExpansions
from transforms.sequence import Sequence

__all__ = [
    "ChannelsLast",
    "FoldConstants",
    "FoldScales",
    "FuseElementwise",
    "FuseEpilogues",
    "LowerPrecision",
    "MakeViews",
    "Offload",
    "PlanMemory",
    "SelectExpansions",
    "Sequence",
]
