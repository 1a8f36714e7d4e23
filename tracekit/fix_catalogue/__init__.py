"""Every fix that tracekit offers, in a module for each purpose. A framework may respell one by its identity."""

from importlib import import_module
from pkgutil import iter_modules

from tracekit.fix_catalogue.fix import FixKind


def all_kinds() -> list[FixKind]:
    modules = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]
    return [kind for module in modules for kind in vars(module).values() if isinstance(kind, FixKind)]
