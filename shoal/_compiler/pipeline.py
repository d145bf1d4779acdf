"""The default pipeline."""

from collections.abc import Iterable, MutableMapping

import dace
import numpy as np
from dace.transformation.pass_pipeline import Pass

import transforms
from shoal._compiler.progress import Report


def default_passes(weights: MutableMapping[str, np.ndarray], on_gpu: bool, precision: str | None) -> list[Pass]:
    return [
        transforms.RecognizeActivations(),
        transforms.RecognizeNorms(),
        transforms.RecognizeAttention(),
        transforms.FoldScales(weights, precision),
        transforms.FuseEpilogues(weights, precision),
        transforms.MergeProducts(),
        *([transforms.PackPatches()] if on_gpu and precision in ("fp16", "bf16") else []),
        *([] if precision is None else [transforms.LowerPrecision(precision, tanh_gelu=on_gpu)]),
        transforms.ChannelsLast(),
        transforms.LayOutMatrices(),
        transforms.FoldConstants(weights),
        transforms.FuseElementwise(),
        transforms.LowerMultidevice(),
        *placing_passes(on_gpu),
    ]


def placing_passes(on_gpu: bool) -> list[Pass]:
    """The passes that ready a rank's program for its device."""
    return [
        transforms.MakeViews(),
        *([transforms.Offload()] if on_gpu else []),
        transforms.ExpandStages(),
        transforms.SelectExpansions(),
        transforms.Sequence(),
        transforms.PlanMemory(),
    ]


def apply_passes(passes: Iterable[Pass], sdfg: dace.SDFG, report: Report) -> None:
    for step in passes:
        report(f"Transforming: {type(step).__name__}")
        step.apply_pass(sdfg, {})
