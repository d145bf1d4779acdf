"""Reads the multi-device annotations of ONNX, which came with IR version 11."""

from pathlib import Path

import onnx

from libnodes.errors import InputError
from sdfg_frontend.reading import loading


def device_annotations(source: Path | bytes, ranks: int) -> dict[str, dict[str, int]]:
    """``{"rank": n}`` or ``{"axis": n}`` by tensor name, from the model's first configuration for ``ranks`` devices.

    A pipeline stage is taken for the rank of the same number. Raises InputError for what Shoal cannot obey.
    """
    model = loading.parse(source)
    if not model.configuration:
        return {}
    if not (suitable := [found.name for found in model.configuration if found.num_devices == ranks]):
        counts = " or ".join(sorted({str(found.num_devices) for found in model.configuration}))
        raise InputError(f"The model is annotated for {counts} devices, not for {ranks}. List that many in `devices`.")
    wishes: dict[str, dict[str, int]] = {}
    for node in model.graph.node:
        for found in (found for found in node.device_configurations if found.configuration_id == suitable[0]):
            if found.HasField("pipeline_stage"):
                wishes |= {name: {"rank": found.pipeline_stage} for name in node.output if name}
            for spec in found.sharding_spec:
                wishes |= _wishes(node, spec, ranks)
    return wishes


def names_in(source: Path | bytes) -> set[str]:
    """Those of the model's nodes, and of the tensors that they use."""
    return {name for node in loading.parse(source).graph.node for name in (node.name, *node.input, *node.output)}


def _wishes(node: onnx.NodeProto, spec: onnx.ShardingSpecProto, ranks: int) -> dict[str, dict[str, int]]:
    groups = {entry.key: list(entry.value) for entry in spec.index_to_device_group_map}
    shards = [groups.get(device, [device]) for device in spec.device]
    dims = [dim for dim in spec.sharded_dim if any(part.num_shards != 1 for part in dim.simple_sharding)]
    if not dims:  # the tensor is whole on each of its devices
        devices = {device for shard in shards for device in shard}
        return {name: {"rank": min(devices)} for name in node.output if name} if len(devices) == 1 else {}
    counts = [[part.num_shards for part in dim.simple_sharding] for dim in dims]
    if counts != [[ranks]] or shards != [[rank] for rank in range(ranks)]:
        raise InputError(
            f"The model shards {spec.tensor_name!r} into {counts} parts on the devices {shards}. Shoal shards a tensor "
            f"on one axis, over all {ranks} devices in order. Change the annotation, or use another `parallel`."
        )
    return {spec.tensor_name: {"axis": dims[0].axis}}
