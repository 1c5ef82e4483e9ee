"""Objects that users name as `module:attribute`: factories, wrappers and strategies."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any


def import_user_module(name: str) -> ModuleType:
    """Import an installed module, or else one from the working directory."""
    if (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.append(working_directory)
    importlib.invalidate_caches()
    return importlib.import_module(name.removesuffix(".py"))


def import_object(path: str) -> Any:
    """Return the object that `path`, of the form `module:attribute`, names. Raises `ValueError` if there is none."""
    module_name, separator, attribute = path.partition(":")
    if not (module_name and separator and attribute):
        raise ValueError(f"{path!r} does not have the form module:name")
    module = import_user_module(module_name)
    if not hasattr(module, attribute):
        raise ValueError(f"{path}: the module {module_name} has no attribute {attribute!r}")
    return getattr(module, attribute)
