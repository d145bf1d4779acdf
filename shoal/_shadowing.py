"""Notices when a user's own module, such as ``transforms.py``, hides one of Shoal's packages."""

import importlib.util
from pathlib import Path

#: Shoal's other packages, each with a file that tells it from a stranger of the same name.
PACKAGES = {"libnodes": "support_library.py", "sdfg_frontend": "importer.py", "transforms": "fold_constants.py"}


def check() -> None:
    for name, landmark in PACKAGES.items():
        spec = importlib.util.find_spec(name)
        if spec and not any((Path(folder) / landmark).is_file() for folder in spec.submodule_search_locations or ()):
            where = spec.origin or ", ".join(spec.submodule_search_locations or ())
            raise ImportError(
                f"'{where}' hides Shoal's package `{name}`. Rename it, or run Python from another folder."
            )
