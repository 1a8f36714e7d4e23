"""Every fix that tracekit can offer, as data. `fixes/`, `oom/` and `findings/` decide which of them a job gets.

`fix.py` defines an entry, and each `for_*.py` lists the entries for one purpose. `preconditions.py` has the conditions
under which an entry applies. `wording.py` turns a fix into a claim and edits for one job, in its framework's words.
`wont_help.py` lists the warnings against popular remedies.
"""

from importlib import import_module
from pkgutil import iter_modules

from tracekit.fix_catalogue.fix import FixKind


def all_kinds() -> list[FixKind]:
    modules = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]
    return [kind for module in modules for kind in vars(module).values() if isinstance(kind, FixKind)]
