"""Find the families and the methods, so that adding one only takes adding a file."""

import pkgutil
from importlib import import_module
from typing import Any


def discover(package: str, attribute: str) -> dict[str, Any]:
    """Import each module of `package`, and return their `attribute`s by name."""
    modules = pkgutil.iter_modules(import_module(package).__path__)
    found = [getattr(import_module(f".{module.name}", package), attribute) for module in modules]
    return {each.name: each for each in found}
