"""Forwards :mod:`libnodes.postponed`."""

from libnodes.postponed import is_in_multidevice_map, postpone, resume  # noqa: F401
