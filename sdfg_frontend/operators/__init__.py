"""The lowerings, one file for each family. Importing a file registers its lowerings."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
