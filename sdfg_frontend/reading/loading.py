"""Reads an ONNX model from a path, bytes or a ``ModelProto``."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from libnodes.errors import InputError
from libnodes.formulas import dtypes
from sdfg_frontend.reading import wire

Source = str | os.PathLike | bytes | onnx.ModelProto

_LFS_POINTER = b"version https://git-lfs"
FOUR_BITS = {ir.DataType.INT4: np.int8, ir.DataType.UINT4: np.uint8}
#: By their ONNX types.
FLOAT8: dict[int, str] = {
    kind: kind.numpy().name
    for kind in (
        ir.DataType.FLOAT8E4M3FN,
        ir.DataType.FLOAT8E4M3FNUZ,
        ir.DataType.FLOAT8E5M2,
        ir.DataType.FLOAT8E5M2FNUZ,
    )
}


def is_source(source: Any) -> bool:
    return isinstance(source, Source)


def frozen(source: Source) -> Path | bytes:
    """``source`` in a form that later changes to the working folder or to a ``ModelProto`` do not affect."""
    if not isinstance(source, onnx.ModelProto):
        return source if isinstance(source, bytes) else Path(source).absolute()
    try:
        return source.SerializeToString(deterministic=True)
    except Exception as error:
        raise InputError(
            f"The model cannot be serialized ({error}). If it is larger than 2 GB, save it with "
            "onnx.save(model, path, save_as_external_data=True) and pass the path."
        ) from error


def _describe(source: Source) -> str:
    return "The model" if isinstance(source, bytes | onnx.ModelProto) else f"'{os.fspath(source)}'"


def _read(source: str | os.PathLike | bytes) -> bytes:
    try:
        return source if isinstance(source, bytes) else Path(source).read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read {_describe(source)}: {error.strerror}. Give the path of an ONNX file."
        ) from error


def parse(source: Source) -> onnx.ModelProto:
    return _parse(source, lambda data: (data, {}))[0]


def _parse(source: Source, split: Callable[[bytes], tuple[bytes, dict]]) -> tuple[onnx.ModelProto, dict]:
    """The model, and the raw data that ``split`` took out of its initializers."""
    weights: dict[int, memoryview] = {}
    if isinstance(source, onnx.ModelProto):
        proto, start = source, b""
    else:
        data, proto = _read(source), onnx.ModelProto()
        start, (rest, weights) = data[:64], split(data)
        try:
            proto.ParseFromString(rest)
        except DecodeError:
            proto.Clear()
        if not proto.graph.output and not isinstance(source, bytes) and not start.startswith(_LFS_POINTER):
            proto, weights = _from_text(source, data), {}
    if proto.graph.output and proto.opset_import:
        return proto, weights
    if start.startswith(_LFS_POINTER):
        problem = "is a Git LFS pointer, not the model itself. Fetch the model with `git lfs pull`"
    elif start.startswith((b"PK\x03\x04", b"\x80\x02")):
        problem = "is a zip archive or a PyTorch checkpoint, not an ONNX model. Export it with torch.onnx.export"
    else:
        problem = "is not an ONNX model, or is damaged or cut short. Export or download it again"
    raise InputError(f"{_describe(source)} {problem}.")


def _from_text(path: str | os.PathLike, data: bytes) -> onnx.ModelProto:
    """The model in the text format that ``onnx.load`` takes for this file's extension. It is empty if there is none."""
    form = onnx.serialization.registry.get_format_from_file_extension(Path(path).suffix)
    if form in (None, "protobuf"):
        return onnx.ModelProto()
    try:
        return onnx.load_model_from_string(data.decode("utf-8-sig"), form)
    except Exception as error:  # each format's parser has exceptions of its own
        detail = error.args[0].decode(errors="replace") if error.args and isinstance(error.args[0], bytes) else error
        reason = " ".join(str(detail).split())[:300].rstrip(".")
        raise InputError(
            f"{_describe(path)} is not a model in ONNX's format {form}: {reason}. Correct it, or export it again."
        ) from error


def _check_kinds(graph: onnx.GraphProto) -> None:
    """Refuses what ONNX allows but onnx-ir cannot read, so that it is not taken for damage."""
    for role, values in {"input": graph.input, "output": graph.output, "value": graph.value_info}.items():
        for value in values:
            kind, words = value.type, list[str]()
            while (case := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
                kind, words = getattr(kind, case).elem_type, [*words, case]
            if case in ("map_type", "opaque_type"):
                described = " of ".join(word.removesuffix("_type") for word in (*words, case))
                hint = " In skl2onnx, give options={'zipmap': False}." if case == "map_type" else ""
                raise InputError(
                    f"The {role} {value.name!r} has an unsupported type, {described}. Export the model with tensors "
                    f"only.{hint}"
                )
    if graph.sparse_initializer:
        name = graph.sparse_initializer[0].values.name
        raise InputError(f"The initializer {name!r} has an unsupported type, sparse tensor. Store it as a dense one.")


def load(source: Source) -> ir.Model:
    """The model, with its nodes in order. External data is checked, but not read."""
    proto, weights = _parse(source, wire.without_weights)
    _check_kinds(proto.graph)
    logger = logging.getLogger("onnx_ir.serde")  # it warns of faults that the import then reports as one error
    was_disabled, logger.disabled = logger.disabled, True
    try:
        model = ir.serde.deserialize_model(proto)
        model.graph.sort()
        if any(isinstance(name, bytes) for name in _names(model)):
            raise ValueError("a name in it is not text")
        for place, raw in weights.items():
            stored = proto.graph.initializer[place]
            kind = ir.DataType(stored.data_type)
            if kind in FOUR_BITS:
                packed = ir.PackedTensor(np.frombuffer(raw, np.uint8), kind, shape=list(stored.dims), name=stored.name)
                model.graph.initializers[stored.name].const_value = packed
            elif kind != ir.DataType.STRING and kind.numpy().name in (
                *dtypes.ALL,
                *FLOAT8.values(),
            ):  # others are refused where they are used
                array = np.frombuffer(raw, kind.numpy()).reshape(stored.dims)
                model.graph.initializers[stored.name].const_value = ir.Tensor(array, kind, name=stored.name)
    except Exception as error:  # onnx-ir reports a malformed graph with many kinds of exception
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, NotImplementedError):
            raise InputError(
                f"{_describe(source)} has an unsupported type in it ({cause}). Export it with dense tensors only."
            ) from error
        raise InputError(f"{_describe(source)} is damaged: {error.__cause__ or error}. Export it again.") from error
    finally:
        logger.disabled = was_disabled
    for tensor in _external_tensors(model):
        tensor.base_dir = _checked_folder(source, tensor)
    return model


def _nodes(model: ir.Model) -> Iterator[ir.Node]:
    graphs: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    return (node for graph in graphs for node in ir.traversal.RecursiveGraphIterator(graph))


def _names(model: ir.Model) -> Iterator[Any]:
    """Protobuf gives bytes for a string that is not UTF-8."""
    for value in (*model.graph.inputs, *model.graph.outputs):
        yield from (value.name, *(getattr(dim, "value", None) for dim in value.shape or ()))
    for node in _nodes(model):
        yield from (node.name, *node.op_identifier(), *node.attributes)
        yield from (value.name for value in (*node.inputs, *node.outputs) if value is not None)


def _external_tensors(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    tensors: list[Any] = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    tensors += [attribute.value for node in _nodes(model) for attribute in node.attributes.values()]
    return (tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor))


def _checked_folder(source: Source, tensor: ir.ExternalTensor) -> Path:
    where = f"The tensor {tensor.name!r} is stored in '{tensor.location}'"
    if isinstance(source, bytes | onnx.ModelProto):
        raise InputError(f"{where}, which cannot be found without the model's folder. Pass the model's path.")
    folder = Path(source).absolute().parent
    path = (folder / tensor.location).resolve()
    homes = [folder.resolve(), Path(source).resolve().parent]  # a model that is a link may have data beside either end
    if (folder / tensor.location).parent.resolve().is_relative_to(homes[0]):
        homes += _blob_stores(*homes)
    if not any(path.is_relative_to(home) for home in homes):
        raise InputError(f"{where}, outside the model's folder. Move the file there, and refer to it by that path.")
    if not path.is_file():
        raise InputError(f"{where}, which is missing from '{folder}'. Copy the external data along with the model.")
    if path.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise InputError(f"{where}, which is cut short. Export or download it again.")
    return folder


def _blob_stores(folder: Path, linked: Path) -> list[Path]:
    """Where the links in a snapshot of Hugging Face's cache lead, for a model in ``folder`` that lies in ``linked``.

    ``<cache>/<repository>/snapshots`` links into ``<repository>/blobs``, and that may link into ``<cache>/blobs/<xx>``.
    """
    snapshots = [parent for parent in folder.parents if parent.name == "snapshots"]
    stores = [owner / "blobs" for found in snapshots for owner in (found.parent, found.parent.parent)]
    return stores + [linked.parent] * (linked != folder and linked.parent.name == "blobs")


def fingerprint(source: Path | bytes) -> str:
    """A digest of the model and of all its external data."""
    data = _read(source)
    digest, may_have_external_data = hashlib.sha256(data), b"location" in data  # the key that names a data file
    del data
    if may_have_external_data:
        for path in sorted({tensor.path for tensor in _external_tensors(load(source))}):
            with open(path, "rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def dtype_name(element_type: int, owner: str) -> str:
    """The NumPy name of an ONNX element type. ``owner`` says what has it, for the error if Shoal lacks it."""
    known = {code.value: code for code in ir.DataType if code != ir.DataType.UNDEFINED}
    name = known[element_type].numpy().name if element_type in known else "undefined"
    if name not in dtypes.ALL:
        shown = known[element_type].name.lower() if element_type in known else name
        raise InputError(f"{owner} has the type {shown}. Convert it to one of: {', '.join(dtypes.ALL)}.")
    return name


def widened(tensor: ir.TensorProtocol) -> np.ndarray:
    """The values of a tensor of :data:`FOUR_BITS` in bytes, or of one of :data:`FLOAT8` in float16."""
    try:
        return tensor.numpy().astype(FOUR_BITS.get(tensor.dtype, np.float16))
    except (ValueError, OSError) as error:
        raise InputError(f"The tensor {tensor.name!r} is damaged: {error}. Export the model again.") from error


def to_numpy(tensor: ir.TensorProtocol) -> np.ndarray:
    """The tensor's values. External data is mapped, not copied."""
    dtype = dtypes.to_numpy(dtype_name(tensor.dtype, f"The tensor {tensor.name!r}"))
    try:
        if isinstance(tensor, ir.ExternalTensor) and tensor.size:
            return np.asarray(np.memmap(tensor.path, dtype, "r", tensor.offset or 0, tensor.shape.numpy()))
        return tensor.numpy()
    except (ValueError, OSError) as error:
        raise InputError(f"The tensor {tensor.name!r} is damaged: {error}. Export the model again.") from error
