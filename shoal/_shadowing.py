"""Notices when a user's own module, such as ``transforms.py``, hides one of Shoal's packages."""

import importlib.util
from pathlib import Path

#: Shoal's other packages, each with an entry that tells it from a stranger of the same name.
PACKAGES = {"libnodes": "old_names.py", "sdfg_frontend": "sample.py", "transforms": "dace_faults"}


def check() -> None:
    for name, landmark in PACKAGES.items():
        spec = importlib.util.find_spec(name)
        if spec and not any((Path(folder) / landmark).exists() for folder in spec.submodule_search_locations or ()):
            where = spec.origin or ", ".join(spec.submodule_search_locations or ())
            raise ImportError(
                f"'{where}' hides Shoal's package `{name}`. Rename it, or run Python from another folder."
            )
