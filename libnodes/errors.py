"""The errors that every package raises."""


class Error(Exception):
    """Base of all of Shoal's errors. The message names the cause and the remedy."""


class InputError(Error, ValueError):
    """A model, an array or an option cannot be used as given."""


class MachineError(Error, RuntimeError):
    """The machine lacks something, or a compiler, a library or a device failed."""
