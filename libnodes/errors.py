"""The errors that every package raises."""

import errno
import os


class Error(Exception):
    """Base of all of Shoal's errors. The message names the cause and the remedy."""


class InputError(Error, ValueError):
    """A model, an array or an option cannot be used as given."""


class MachineError(Error, RuntimeError):
    """The machine lacks something, or a compiler, a library or a device failed."""


class NodeRefusedError(InputError):
    """A node cannot take part in training. The message completes a sentence that starts with the node's name."""

    def __init__(self, origin: str, message: str) -> None:
        super().__init__(f"Node {origin!r} {message}")
        self.origin, self.message = origin, message


class NoGradientError(NodeRefusedError):
    def __init__(self, origin: str, detail: str = "") -> None:
        super().__init__(origin, f"has no gradient{detail}. Freeze the weights before it, or change the model.")


def is_out_of_space(error: BaseException | None) -> bool:
    """Whether ``error`` or one of its causes tells of a full disk. It may quote a compiler, which gives only text."""
    texts = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    return error is not None and (any(text in str(error) for text in texts) or is_out_of_space(error.__cause__))
