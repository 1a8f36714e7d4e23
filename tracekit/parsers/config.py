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
_MARKER = re.compile(rf"""(?m)(^|[{{,])\s*["']?({"|".join(_MARKERS)})["']?\s*:""")
_OPENING = re.compile(r"""(?s)\s*((#|//)[^\n]*\n\s*|/\*.*?\*/\s*)*(\{|["']?\w+["']?\s*:)""")
_LOG_LINE = re.compile(r"Traceback|\d:\d\d:\d\d|out of memory|\[(INFO|WARNING|rank\d+)\]")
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
# cpu_offload_use_pin_memory is accepted too, but DeepSpeed passes it on to nothing.
_OLD_SWITCHES = {
    ds.ZERO + "cpu_offload": ds.OFFLOAD_OPTIMIZER,
    ds.ZERO + "cpu_offload_param": ds.OFFLOAD_PARAM,
    ds.ZERO + "cpu_offload_params": ds.OFFLOAD_PARAM,
}


def read_config(path: Path, text: str) -> ds.DeepSpeedConfig | None:
    """The settings, or None for text of another kind."""
    if not _MARKER.search(text) or not (opening := _OPENING.match(text)):
        return None
    try:
        document = load_hjson(text)
    except ValueError as error:
        if opening[3] != "{" or _LOG_LINE.search(text):
            return None  # a log that quotes a config
        raise TracekitError(
            path, f"the DeepSpeed config is not valid JSON or HJSON ({error})", "Correct it, or leave it out"
        ) from error
    if not isinstance(document, dict) or not any(marker in document for marker in _MARKERS):
        return None
    return ds.DeepSpeedConfig(path, settings_of(document), document=document)


def load_hjson(text: str) -> Any:
    """Raises ValueError for any text that is not HJSON."""
    import hjson

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise ValueError(f"the key {repeated[0]} is given twice")
        return dict(pairs)

    try:
        return hjson.loads(text, object_pairs_hook=without_repeats)
    except (ArithmeticError, LookupError, RecursionError) as error:
        raise ValueError("it ends early, nests too deeply or holds an impossible number") from error


def settings_of(document: dict[str, Any]) -> dict[str, ds.Value]:
    given = {_ALIASES.get(key, key): value for key, value in _flattened(document, "")}
    if given.pop("zero_optimization", None) is True:  # the oldest spelling is a bare boolean
        given[ds.STAGE] = 1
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
            yield name, _number_or_text(clean(str(value))[:200])


def _number_or_text(text: str) -> ds.Value:
    """DeepSpeed's validators take "5e8" for the number."""
    return (
        int(float(text))
        if re.fullmatch(r"\d{1,15}(\.\d+)?([eE]\+?\d{1,2})?", text) and float(text).is_integer()
        else text
    )
