"""Leaves DaCe unloaded until something needs it.

After ``import shoal``, DaCe knows Shoal's nodes, transformations and ``GPU_Multidevice``, whichever comes first.
"""

import contextlib
import gc
import importlib
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: Whichever of these is imported first is followed by the last, which imports the others.
_PACKAGES = ("dace", "libnodes", "transforms")


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """An import makes little garbage, and looking for it would take a fifth of the time."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # these two calls make all objects old, so that no collection is due
            gc.freeze()
            gc.unfreeze()
        gc.enable()


class _Watcher:
    """An entry of ``sys.meta_path`` that goes away at the first import of one of the packages."""

    def find_spec(self, name: str, *arguments: Any) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self and name in _PACKAGES)
        spec = next(filter(None, (finder.find_spec(name, *arguments) for finder in others)), None)
        if spec:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, own: Any, watcher: _Watcher) -> None:
        self._own, self._watcher = own, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._own  # type: ignore[union-attr]
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self._watcher)
        with without_collections():
            self._own.exec_module(module)
            importlib.import_module(_PACKAGES[-1])


def register_with_dace() -> None:
    if "dace" in sys.modules:
        with without_collections():
            importlib.import_module(_PACKAGES[-1])
    else:
        sys.meta_path.insert(0, _Watcher())
