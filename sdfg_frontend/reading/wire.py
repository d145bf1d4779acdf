"""Takes the weights out of a serialized model before it is parsed. Protobuf would copy each of them twice."""

from collections.abc import Callable, Iterator

#: The numbers of ``ModelProto.graph``, ``GraphProto.initializer`` and ``TensorProto.raw_data``.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_VARINT, _BYTES, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_SMALLEST_TAKEN = 1 << 12


def without_weights(data: bytes) -> tuple[bytes, dict[int, memoryview]]:
    """The model without the raw data of its large initializers, and those data by the initializer's place."""
    weights: dict[int, memoryview] = {}
    count = 0

    def initializer(message: memoryview) -> bytes | memoryview:
        nonlocal count
        count += 1
        if len(message) < _SMALLEST_TAKEN:
            return message
        fields = list(_fields(message))
        weights.update((count - 1, payload) for number, _, payload in fields if number == _RAW_DATA)
        return b"".join(whole for number, whole, _ in fields if number != _RAW_DATA)

    try:
        return _rewritten(memoryview(data), _GRAPH, lambda graph: _rewritten(graph, _INITIALIZER, initializer)), weights
    except (IndexError, KeyError):  # damaged, which the parser will say
        return data, {}


def _rewritten(message: memoryview, field: int, rewrite: Callable[[memoryview], bytes | memoryview]) -> bytes:
    parts: list[bytes | memoryview] = []
    for number, whole, payload in _fields(message):
        if number == field:
            new = rewrite(payload)
            parts += [_encoded(field << 3 | _BYTES), _encoded(len(new)), new]
        else:
            parts.append(whole)
    return b"".join(parts)


def _fields(message: memoryview) -> Iterator[tuple[int | None, memoryview, memoryview]]:
    """Each field's number if it holds bytes, all of the field, and those bytes."""
    end = 0
    while (start := end) < len(message):
        tag, at = _decoded(message, start)
        kind = tag & 7
        size, at = _decoded(message, at) if kind in (_VARINT, _BYTES) else (_FIXED_SIZES[kind], at)
        end = at if kind == _VARINT else at + size
        if end > len(message):
            raise IndexError(end)
        yield tag >> 3 if kind == _BYTES else None, message[start:end], message[at:end]


def _decoded(message: memoryview, at: int) -> tuple[int, int]:
    """The number at ``at``, and where it ends."""
    value = 0
    for n in range(10):
        value |= (message[at + n] & 0x7F) << 7 * n
        if message[at + n] < 0x80:
            return value, at + n + 1
    raise IndexError(at)


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)
