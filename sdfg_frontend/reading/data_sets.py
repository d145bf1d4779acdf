"""Reads the ``test_data_set`` folders that come with ONNX's model zoo."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from libnodes.errors import InputError
from sdfg_frontend.reading.loading import to_numpy


def read(folder: Path, role: str, names: Sequence[str]) -> dict[str, np.ndarray]:
    """The tensors in ``<role>_0.pb``, ``<role>_1.pb``... One with none of ``names`` is named by its position."""
    arrays: dict[str, np.ndarray] = {}
    while (path := folder / f"{role}_{len(arrays)}.pb").is_file():
        try:
            tensor = onnx.TensorProto.FromString(path.read_bytes())
        except DecodeError as error:
            raise InputError(f"'{path}' is not an ONNX tensor, or is damaged. Download it again.") from error
        name = tensor.name if tensor.name in names or len(arrays) >= len(names) else names[len(arrays)]
        if name in arrays or tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise InputError(f"'{path}' repeats the tensor {name!r}, or does not hold its values. Write it again.")
        arrays[name] = to_numpy(ir.serde.deserialize_tensor(tensor))
    if not arrays:
        raise InputError(f"'{folder}' has no {role}_0.pb. Give a test_data_set folder, or an .npz file.")
    return arrays
