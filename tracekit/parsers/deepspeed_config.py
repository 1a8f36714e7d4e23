"""DeepSpeed's configuration, read as DeepSpeed reads it: JSON or HJSON, with no key twice."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tracekit.errors import TracekitError
from tracekit.frameworks.deepspeed import config_keys
from tracekit.frameworks.deepspeed.config import DeepSpeedConfig
from tracekit.frameworks.deepspeed.config_keys import ConfigValue
from tracekit.parsers.text import clean
from tracekit.privacy import is_secret_name

# These are chosen, far above what a real config needs: a few kilobytes, short values, and two or three levels.
MAX_CONFIG_BYTES = 1 << 20
_VALUE_CHARACTERS = 200
_MAX_LEVELS = 4
_QUOTED_CHARACTERS = 40  # An error quotes this much of a value, and so stays one line.
_TELLTALE_KEYS = ("zero_optimization", config_keys.GLOBAL_BATCH, config_keys.MICRO_BATCH)
_TELLTALE_KEY = re.compile(rf"""\b({"|".join(_TELLTALE_KEYS)})["']?\s*:""")
_COMMENTS = re.compile(r"(?s)(?:\s+|(?:#|//)[^\n]*|/\*.*?\*/)*")
_FENCE = re.compile(r"(?m)^```\w*[ \r]*$")  # These stand around a config that was copied from an issue.
_FIRST_KEY = re.compile(r"""["']?\w+["']?\s*:""")
_MONITORS = ("tensorboard", "wandb", "comet", "csv_monitor")
# A text with any of these is a log that quotes a config.
LOG_LINE = re.compile(r"Traceback|\d:\d\d:\d\d|out of memory|Max_MA|time \(ms\)|return code|\[(INFO|WARNING|rank\d+)\]")
# DeepSpeed accepts these other spellings.
_ALIASES = {
    "bfloat16.enabled": "bf16.enabled",
    **{
        key.replace("stage3_", ""): key
        for key in (
            config_keys.PREFETCH,
            config_keys.MAX_LIVE,
            config_keys.MAX_REUSE,
            config_keys.PERSISTENCE,
            config_keys.ZERO + "stage3_model_persistence_threshold",
        )
    },
}
# These keys have no default, so a value of the right type stands in for one.
_WITHOUT_DEFAULT: dict[str, ConfigValue] = {
    config_keys.OVERLAP: True,
    config_keys.MICRO_BATCH: 1,
    config_keys.ACCUMULATION: 1,
    config_keys.GLOBAL_BATCH: 1,
}
# cpu_offload_use_pin_memory is accepted too, but DeepSpeed passes it on to nothing.
_OLD_OFFLOAD_FLAGS = {
    config_keys.ZERO + "cpu_offload": config_keys.OFFLOAD_OPTIMIZER,
    config_keys.ZERO + "cpu_offload_param": config_keys.OFFLOAD_PARAM,
    config_keys.ZERO + "cpu_offload_params": config_keys.OFFLOAD_PARAM,
}


def read_config(path: Path, text: str) -> DeepSpeedConfig | None:
    """Returns the settings, or None for text of another kind. A config that DeepSpeed would refuse is refused."""
    text = without_fences(text)
    comments = _COMMENTS.match(text)
    start = comments.end() if comments else 0
    braced = text.startswith("{", start)
    if not _TELLTALE_KEY.search(text) or not (braced or _FIRST_KEY.match(text, start)):
        return None
    remedy = "Correct it, or leave it out"
    try:
        document = load_hjson(text)
    except ValueError as error:
        if not braced or LOG_LINE.search(text):
            return None  # This is a log that quotes a config.
        raise TracekitError(path, f"the DeepSpeed config is not valid JSON or HJSON ({error})", remedy) from error
    if not isinstance(document, dict) or not _is_deepspeed_config(document):
        return None
    settings = settings_of(document)
    if wrong := next((key for key, value in settings.items() if not _is_acceptable(key, value)), None):
        if not braced and "zero_optimization." not in wrong:
            return None  # This is YAML, or a log, which HJSON takes for keys and unquoted text.
        cause = f"{wrong} is {str(settings[wrong])[:_QUOTED_CHARACTERS]!r}, which DeepSpeed does not accept"
        raise TracekitError(path, cause, remedy)
    return DeepSpeedConfig(path, settings, document=_with_floats_kept(text, document))


def without_fences(text: str) -> str:
    """Returns the text without Markdown's ``` lines."""
    return _FENCE.sub("", text)


def _with_floats_kept(text: str, document: dict[str, Any]) -> dict[str, Any]:
    """Returns the document as JSON reads it, if it is JSON, as accelerate needs it to be.

    HJSON reads 0.0 as 0, and Adam refuses betas of two types.
    """
    try:
        return dict(json.loads(text))
    except ValueError:
        return document


def _is_deepspeed_config(document: dict[str, Any]) -> bool:
    """Tells whether a document has a key that only DeepSpeed uses, or a batch size among mostly DeepSpeed's keys."""
    if "zero_optimization" in document or config_keys.MICRO_BATCH in document:
        return True
    # A Trainer's state and many argument files have a train_batch_size too, among keys that are not DeepSpeed's.
    return config_keys.GLOBAL_BATCH in document and is_mostly_deepspeeds(document)


def is_mostly_deepspeeds(document: dict[str, Any]) -> bool:
    """Tells whether more than half of a document's top-level keys are DeepSpeed's."""
    known = [key for key in document if config_keys.TRAINING_SECTIONS.fullmatch(key) or key in _MONITORS]
    return len(known) > len(document) / 2


def _is_acceptable(key: str, value: ConfigValue) -> bool:
    """Tells whether DeepSpeed accepts the value. Only the settings that the analysis leans on are checked."""
    if key == "zero_optimization":
        return False
    default = config_keys.DEFAULTS.get(key, _WITHOUT_DEFAULT.get(key))
    if default is None or value == config_keys.AUTO:
        return True
    if isinstance(default, str):
        return value in ("none", "cpu", "nvme")
    if isinstance(default, bool):
        return value in (True, False)
    if key == config_keys.STAGE:
        return value in (0, 1, 2, 3)
    return not isinstance(value, str) and value >= 0


def load_hjson(text: str) -> Any:
    """Returns the parsed text. It raises ValueError for any text that is not HJSON, or that gives a key twice."""
    import hjson

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise ValueError(f"the key {repeated[0]} is given twice")
        return dict(pairs)

    try:
        return hjson.loads(text + "\n", object_pairs_hook=without_repeats)
    except (ArithmeticError, LookupError, RecursionError) as error:
        raise ValueError("it ends early, nests too deeply or holds an impossible number") from error


def settings_of(document: dict[str, Any]) -> dict[str, ConfigValue]:
    """Returns a config's values under dotted keys, with old spellings turned into the current ones."""
    given = {_ALIASES.get(key, key): value for key, value in _flattened(document, "")}
    if isinstance(given.get("zero_optimization"), bool):  # This is the oldest spelling.
        given[config_keys.STAGE] = int(given.pop("zero_optimization"))
    if given.get(config_keys.OVERLAP) in (0, 1):
        given[config_keys.OVERLAP] = bool(given[config_keys.OVERLAP])
    for switch, block in _OLD_OFFLOAD_FLAGS.items():
        if given.pop(switch, None) is True:
            given.setdefault(block + ".device", "cpu")
    return given


def _flattened(block: dict[str, Any], prefix: str) -> Iterator[tuple[str, ConfigValue]]:
    """Yields each value that is set, under its dotted key. Credentials are left out."""
    for key, value in block.items():
        name = prefix + clean(str(key))
        if is_secret_name(name):
            continue
        if isinstance(value, dict):
            if name.count(".") < _MAX_LEVELS:
                yield from _flattened(value, name + ".")
        elif isinstance(value, float) and value.is_integer():
            yield name, int(value)
        elif isinstance(value, float):
            yield name, value if math.isfinite(value) else str(value)
        elif isinstance(value, bool | int):
            yield name, value
        elif value is not None:
            yield name, _coerced(clean(str(value))[:_VALUE_CHARACTERS])


def _coerced(text: str) -> ConfigValue:
    """Returns the value as DeepSpeed's validators take it: "5e8" is the number, and "true" is the boolean."""
    if re.fullmatch(r"\d{1,15}(_\d{3}){0,5}(\.\d+)?([eE]\+?\d{1,2})?", text) and float(text).is_integer():
        return int(float(text))
    return {"true": True, "false": False}.get(text.lower(), text)
