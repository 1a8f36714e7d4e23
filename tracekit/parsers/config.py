"""DeepSpeed's configuration, read as DeepSpeed reads it: JSON or HJSON, with no key twice."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tracekit import ds_config as ds
from tracekit.errors import TracekitError
from tracekit.parsers.text import clean

MAX_CONFIG_BYTES = 1 << 20
_MARKERS = ("zero_optimization", ds.GLOBAL_BATCH, ds.MICRO_BATCH)
_MARKER = re.compile(rf"""\b({"|".join(_MARKERS)})["']?\s*:""")
_COMMENTS = re.compile(r"(?s)(?:\s+|(?:#|//)[^\n]*|/\*.*?\*/)*")
_FENCE = re.compile(r"(?m)^```\w*[ \r]*$")  # around a config that was copied from an issue
_FIRST_KEY = re.compile(r"""["']?\w+["']?\s*:""")
# A Trainer's state and many argument files have a train_batch_size too, among keys that are not these.
_SECTIONS = re.compile(
    r"train_batch_size|gradient_\w+|b?f(p|loat)?16|amp|optimizer|scheduler|steps_per_print|wall_clock_breakdown"
    r"|zero_\w+|prescale_gradients|activation_checkpointing|flops_profiler|tensorboard|wandb|data_types|pipeline"
)
_LOG_LINE = re.compile(
    r"Traceback|\d:\d\d:\d\d|out of memory|Max_MA|time \(ms\)|return code|\[(INFO|WARNING|rank\d+)\]"
)
_ALIASES = {
    "bfloat16.enabled": "bf16.enabled",
    **{
        key.replace("stage3_", ""): key
        for key in (
            ds.PREFETCH,
            ds.MAX_LIVE,
            ds.MAX_REUSE,
            ds.PERSISTENCE,
            ds.ZERO + "stage3_model_persistence_threshold",
        )
    },
}
_WITHOUT_DEFAULT: dict[str, ds.Value] = {ds.OVERLAP: True, ds.MICRO_BATCH: 1, ds.ACCUMULATION: 1, ds.GLOBAL_BATCH: 1}
# cpu_offload_use_pin_memory is accepted too, but DeepSpeed passes it on to nothing.
_OLD_SWITCHES = {
    ds.ZERO + "cpu_offload": ds.OFFLOAD_OPTIMIZER,
    ds.ZERO + "cpu_offload_param": ds.OFFLOAD_PARAM,
    ds.ZERO + "cpu_offload_params": ds.OFFLOAD_PARAM,
}


def read_config(path: Path, text: str) -> ds.DeepSpeedConfig | None:
    """The settings, or None for text of another kind."""
    text = _FENCE.sub("", text)
    comments = _COMMENTS.match(text)
    start = comments.end() if comments else 0
    braced = text.startswith("{", start)
    if not _MARKER.search(text) or not (braced or _FIRST_KEY.match(text, start)):
        return None
    remedy = "Correct it, or leave it out"
    try:
        document = load_hjson(text)
    except ValueError as error:
        if not braced or _LOG_LINE.search(text):
            return None  # a log that quotes a config
        raise TracekitError(path, f"the DeepSpeed config is not valid JSON or HJSON ({error})", remedy) from error
    if not isinstance(document, dict) or not _is_deepspeeds(document):
        return None
    settings = settings_of(document)
    if wrong := next((key for key, value in settings.items() if not _is_acceptable(key, value)), None):
        if not braced and "zero_optimization." not in wrong:
            return None  # YAML, or a log, which HJSON takes for keys and unquoted text
        cause = f"{wrong} is {str(settings[wrong])[:40]!r}, which DeepSpeed does not accept"
        raise TracekitError(path, cause, remedy)
    return ds.DeepSpeedConfig(path, settings, document=document)


def _is_deepspeeds(document: dict[str, Any]) -> bool:
    if "zero_optimization" in document or ds.MICRO_BATCH in document:
        return True
    return ds.GLOBAL_BATCH in document and sum(bool(_SECTIONS.fullmatch(key)) for key in document) > len(document) / 2


def _is_acceptable(key: str, value: ds.Value) -> bool:
    """Only the settings that the analysis leans on are checked."""
    if key == "zero_optimization":
        return False
    like = ds.DEFAULTS.get(key, _WITHOUT_DEFAULT.get(key))
    if like is None or value == ds.AUTO:
        return True
    if isinstance(like, str):
        return value in ("none", "cpu", "nvme")
    if isinstance(like, bool):
        return value in (True, False)
    return value in (0, 1, 2, 3) if key == ds.STAGE else not isinstance(value, str) and value >= 0


def load_hjson(text: str) -> Any:
    """Raises ValueError for any text that is not HJSON."""
    import hjson

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise ValueError(f"the key {repeated[0]} is given twice")
        return dict(pairs)

    try:
        return hjson.loads(text + "\n", object_pairs_hook=without_repeats)
    except (ArithmeticError, LookupError, RecursionError) as error:
        raise ValueError("it ends early, nests too deeply or holds an impossible number") from error


def settings_of(document: dict[str, Any]) -> dict[str, ds.Value]:
    given = {_ALIASES.get(key, key): value for key, value in _flattened(document, "")}
    if isinstance(given.get("zero_optimization"), bool):  # the oldest spelling
        given[ds.STAGE] = int(given.pop("zero_optimization"))
    if given.get(ds.OVERLAP) in (0, 1):
        given[ds.OVERLAP] = bool(given[ds.OVERLAP])
    for switch, block in _OLD_SWITCHES.items():
        if given.pop(switch, None) is True:
            given.setdefault(block + ".device", "cpu")
    return given


def _flattened(block: dict[str, Any], prefix: str) -> Iterator[tuple[str, ds.Value]]:
    for key, value in block.items():
        name = prefix + clean(str(key))
        if isinstance(value, dict):
            if name.count(".") < 4:
                yield from _flattened(value, name + ".")
        elif isinstance(value, float):
            yield name, int(value) if value.is_integer() else value if math.isfinite(value) else str(value)
        elif isinstance(value, bool | int):
            yield name, value
        elif value is not None:
            yield name, _coerced(clean(str(value))[:200])


def _coerced(text: str) -> ds.Value:
    """DeepSpeed's validators take "5e8" for the number, and "true" for the boolean."""
    if re.fullmatch(r"\d{1,15}(_\d{3}){0,5}(\.\d+)?([eE]\+?\d{1,2})?", text) and float(text).is_integer():
        return int(float(text))
    return {"true": True, "false": False}.get(text.lower(), text)
