"""The part of a DeepSpeed config that may go into a recording, which people pass around.

Scripts keep their own settings in the same file, keys to accounts among them. So only what DeepSpeed knows is stored,
and the job's own release is asked what that is.
"""

from __future__ import annotations

import inspect
import math
import re
import sys
from functools import cache
from typing import Any

from tracekit.privacy import is_secret_name, masked

_CONFIG_MODULE = re.compile(r"deepspeed\.(?!monitor|nebula)(\w+\.)*\w*(config|constants|lr_schedules)\w*")
# A key is a string in those modules, or a field of one of their models.
_KEY = re.compile(r"""["'](\w+)["']|^ +(\w+): """, re.MULTILINE)
# These blocks say where logs go, under which account, and have no bearing on memory or time.
_MONITORS = frozenset(("wandb", "comet", "tensorboard", "csv_monitor", "nebula"))
# DeepSpeed passes this block on to an optimizer or a scheduler, whose arguments can have any name.
_ARGUMENTS = "params"
_AUTO = "auto"


def storable(block: dict[str, Any], holds_arguments: bool = False) -> dict[str, Any]:
    kept = {}
    for key, value in block.items():
        is_known = key in _known_keys() or (holds_arguments and _is_numeric(value))
        # The Trainer puts an infinity in its config, which JSON cannot hold.
        is_infinite = isinstance(value, float) and not math.isfinite(value)
        if is_known and not is_infinite and not is_secret_name(str(key)):
            kept[key] = _storable_value(value, key == _ARGUMENTS)
    return kept


def _storable_value(value: object, holds_arguments: bool) -> object:
    if isinstance(value, dict):
        return storable(value, holds_arguments)
    if isinstance(value, list | tuple):
        return [_storable_value(item, holds_arguments) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    return masked(str(value))


def _is_numeric(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_numeric, value))
    return isinstance(value, int | float) or value == _AUTO


@cache
def _known_keys() -> frozenset[str]:
    modules = [module for name, module in list(sys.modules.items()) if _CONFIG_MODULE.fullmatch(name)]
    keys = {quoted or field for module in modules for quoted, field in _KEY.findall(inspect.getsource(module))}
    return frozenset(keys - _MONITORS)
