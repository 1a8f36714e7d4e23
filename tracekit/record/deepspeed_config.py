"""DeepSpeed configs for the sidecar: each as the user wrote it, and the part of one that is safe to store.

People pass recordings around, and scripts keep their own settings in the same file, keys to accounts among them. So
only the keys that the job's own release of DeepSpeed knows are stored.
"""

from __future__ import annotations

import copy
import inspect
import math
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from tracekit.privacy import is_secret_name, masked
from tracekit.record.guard import warn_on_failure
from tracekit.record.patches import Patches

ConfigDict = dict[str, Any]

# Lightning builds or edits the config before DeepSpeed sees it.
_EDITING_LIBRARIES = ("lightning", "pytorch_lightning")

_CONFIG_MODULE = re.compile(r"deepspeed\.(?!monitor|nebula)(\w+\.)*\w*(config|constants|lr_schedules)\w*")
# A key is a string in those modules, or a field of one of their models.
_KEY = re.compile(r"""["'](\w+)["']|^ +(\w+): """, re.MULTILINE)
# These blocks say where logs go, under which account, and have no bearing on memory or time.
_MONITORS = frozenset(("wandb", "comet", "tensorboard", "csv_monitor", "nebula"))
# DeepSpeed passes this block on to an optimizer or a scheduler, whose arguments can have any name.
_ARGUMENTS = "params"
_AUTO = "auto"


class GivenConfig(NamedTuple):
    config: ConfigDict
    path: str | None  # It is None where the script gave a dictionary or the text itself.


class GivenConfigs:
    """Keeps each DeepSpeed config as the user wrote it, before the Trainer or accelerate fills it in."""

    def __init__(self) -> None:
        # Each pair is a dictionary that the libraries go on to edit, and a copy of what the user gave, if anything.
        self._loaded: list[tuple[ConfigDict, GivenConfig | None]] = []
        # A script may edit its own dictionary between two engines, so this list has the latest copy first.
        self._given_directly: list[tuple[ConfigDict, GivenConfig | None]] = []

    def watch(self, patches: Patches) -> None:
        def watch_accelerate(module: ModuleType) -> None:
            patches.wrap(module.HfDeepSpeedConfig, "__init__", self._load_in_accelerate)

        def watch_deepspeed(module: ModuleType) -> None:
            patches.wrap(module.DeepSpeedConfig, "__init__", self._load_in_deepspeed)

        def watch_deepspeed_loader(module: ModuleType) -> None:
            patches.wrap(module, "load_ds_config", self._load_in_initialize)

        # The package copies the loader from its module. Either may be the one to wrap, by the order of imports.
        patches.when_imported("deepspeed", watch_deepspeed_loader)
        patches.when_imported("deepspeed.runtime.tensor_parallel.init_utils", watch_deepspeed_loader)
        patches.when_imported("accelerate.utils.deepspeed", watch_accelerate)
        patches.when_imported("deepspeed.runtime.config", watch_deepspeed)

    def original_of(self, edited: object) -> GivenConfig | None:
        return next((given for live, given in self._loaded + self._given_directly if live is edited), None)

    def _is_known(self, document: object) -> bool:
        return any(live is document for live, _ in self._loaded)

    def _load_in_accelerate(self, load: Callable[..., None], instance: Any, /, *args: Any, **kwargs: Any) -> None:
        """Wraps `HfDeepSpeedConfig.__init__`. accelerate and the Trainer fill in "auto" only after that has run."""
        load(instance, *args, **kwargs)
        with warn_on_failure("keep the DeepSpeed config"):
            source = args[0] if args else kwargs["config_file_or_dict"]
            if self._is_known(source):  # The Trainer loads accelerate's half-filled config again.
                given = self.original_of(source)
            elif _was_generated_by_plugin(source):
                given = None
            else:
                given = _as_given(instance.config, source)
            self._loaded.append((instance.config, given))

    def _load_in_initialize(self, load: Callable[..., Any], config: object, *args: Any, **kwargs: Any) -> Any:
        """Wraps `load_ds_config`, with which newer `deepspeed.initialize` reads the file and then drops its path."""
        document = load(config, *args, **kwargs)
        with warn_on_failure("keep the DeepSpeed config"):
            if document is not config:
                self._loaded.append((document, _as_given(document, config)))
        return document

    def _load_in_deepspeed(self, load: Callable[..., None], instance: Any, /, *args: Any, **kwargs: Any) -> None:
        load(instance, *args, **kwargs)
        with warn_on_failure("keep the DeepSpeed config"):
            source = args[0] if args else kwargs["config"]
            document = instance._param_dict
            if not self._is_known(document) and not _is_called_from(_EDITING_LIBRARIES):
                self._given_directly.insert(0, (document, _as_given(document, source)))


def _as_given(document: ConfigDict, source: object) -> GivenConfig:
    path = None
    # The libraries also take a whole config as text, which can be too long for a file's name.
    with suppress(OSError):
        if isinstance(source, str | os.PathLike) and Path(source).is_file():
            path = str(Path(source).absolute())
    return GivenConfig(copy.deepcopy(document), path)


def _was_generated_by_plugin(source: object) -> bool:
    """Tells whether accelerate's plugin made this config from its arguments, because the user gave none.

    The plugin has no `hf_ds_config` until it has done that.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("tracekit."):
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__") != "accelerate.utils.dataclasses":
        return False
    return getattr(frame.f_locals.get("self"), "hf_ds_config", None) is not source


def _is_called_from(packages: tuple[str, ...]) -> bool:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] in packages:
            return True
        frame = frame.f_back
    return False


def storable(block: dict[str, Any], holds_arguments: bool = False) -> dict[str, Any]:
    """Returns a config, or a block of one, without unknown keys and secrets.

    A block that `holds_arguments` of an optimizer or a scheduler also keeps numbers under any name.
    """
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
    """Returns the keys that the job's release of DeepSpeed knows, from the source of its config modules."""
    modules = [module for name, module in list(sys.modules.items()) if _CONFIG_MODULE.fullmatch(name)]
    keys = {quoted or field for module in modules for quoted, field in _KEY.findall(inspect.getsource(module))}
    return frozenset(keys - _MONITORS)
