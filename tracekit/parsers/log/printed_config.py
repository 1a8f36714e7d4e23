"""A DeepSpeed config as the engine prints it: a line for each field, then the user's own JSON."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tracekit.frameworks.deepspeed import config_keys
from tracekit.frameworks.deepspeed.config import DeepSpeedConfig
from tracekit.frameworks.deepspeed.config_keys import ConfigValue
from tracekit.parsers.deepspeed_config import load_hjson, settings_of
from tracekit.parsers.log.lines import without_prefix

TRIGGERS = ("json = {", "zero_config .", ":print]")

_BLOCK_START = re.compile(r"\b(json = |zero_config \.+ )(\{.*)")
_ZERO_LINE = re.compile(r"\bzero_config \.+ (stage=.*)")
_OFFLOAD = re.compile(r"\b(offload_\w{1,20})=\w+\(((?:[^()]|\([^()]*\))*)\)")
_FIELD = re.compile(r"\b(\w+)=(?:<\w+\.\w+: )?'?([\w,.+-]*\w)")
_PRINTED_FIELDS = {
    "fp16_enabled": "fp16.enabled",
    "bfloat16_enabled": "bf16.enabled",
    **{key: key for key in (config_keys.MICRO_BATCH, config_keys.ACCUMULATION, config_keys.GLOBAL_BATCH)},
}
_PRINTED = re.compile(rf":print\]\s+({'|'.join(_PRINTED_FIELDS)})[ .]+(\w+)")
_JSON_LINE = re.compile(r'\s*(?:"|[{}\[\]][\s,{}\[\]]*$|(?:-?\d[\d.eE+-]*|true|false|null),?\s*$)')
_AFTER_UNKNOWN_PREFIX = re.compile(r'\s("\w{1,80}":.*\n?|[}\]],?\s*$)')
# This is chosen, far above a real config's length, so that a block that never closes is given up.
_MAX_BLOCK_LINES = 2000


class PrintedConfig:
    """Collects a config from the lines of a log."""

    def __init__(self) -> None:
        self._fields: dict[str, ConfigValue] = {}
        self._document: dict[str, Any] | None = None
        self._block: list[str] = []
        self._block_is_zero = False
        self._depth = 0

    @property
    def in_block(self) -> bool:
        """Tells whether a JSON block is open, so that every line must be fed."""
        return bool(self._block)

    def feed(self, line: str) -> None:
        """Takes in a line that has one of the `TRIGGERS`, or that comes while a block is open."""
        if block := _BLOCK_START.search(line):
            self._block, self._block_is_zero, self._depth = [], block[1] != "json = ", 0
            self._extend(block[2] + "\n")
        elif zero := _ZERO_LINE.search(line):
            offloads = {name: _fields(inside) for name, inside in _OFFLOAD.findall(zero[1])}
            self._keep_zero_settings(_fields(_OFFLOAD.sub("", zero[1])) | offloads)
        elif printed := _PRINTED.search(line):
            self._fields[_PRINTED_FIELDS[printed[1]]] = _value(printed[2])
        elif self._block:
            self._extend(_json_in(line + "\n"))

    def config(self, path: Path) -> DeepSpeedConfig | None:
        """Returns the config that the lines gave, or None if they gave none."""
        own = settings_of(self._document or {})
        if not own and config_keys.STAGE not in self._fields:
            return None
        # The fields give defaults too, which are kept only where the user's JSON is silent or unknown.
        fields = {
            key: value for key, value in self._fields.items() if config_keys.DEFAULTS.get(key) != value or key in own
        }
        return DeepSpeedConfig(path, own | fields, document=self._document)

    def _extend(self, line: str) -> None:
        """Adds a line to the open block, and parses the block once its braces close."""
        self._block.append(line)
        self._depth += line.count("{") - line.count("}")
        if self._depth > 0 and len(self._block) < _MAX_BLOCK_LINES:
            return
        text, self._block = "".join(self._block), []
        with suppress(ValueError):  # Another rank's lines came between.
            document = load_hjson(text)
            if isinstance(document, dict) and self._block_is_zero:
                self._keep_zero_settings(document)
            elif isinstance(document, dict) and any("batch_size" in key for key in document):
                self._document = document

    def _keep_zero_settings(self, block: dict[str, Any]) -> None:
        """Keeps those of the printed ZeRO settings that the analysis knows."""
        known = {*config_keys.DEFAULTS, config_keys.OVERLAP}
        settings = settings_of({"zero_optimization": block})
        self._fields |= {key: value for key, value in settings.items() if key in known or key.endswith(".pin_memory")}


def _json_in(line: str) -> str:
    """Returns the JSON in a line, or nothing if another process or a progress bar wrote the line into the block."""
    if _JSON_LINE.match(line := without_prefix(line)):
        return line
    found = _AFTER_UNKNOWN_PREFIX.search(line)
    return found[1] if found else ""


def _fields(text: str) -> dict[str, ConfigValue]:
    """Returns the name=value pairs of a printed object, without those that are None."""
    return {name: _value(value) for name, value in _FIELD.findall(text) if value != "None"}


def _value(text: str) -> ConfigValue:
    """Returns a printed value as a number or a boolean, or else as it is."""
    if re.fullmatch(r"[0-9][0-9,]{0,24}", text):
        return int(text.replace(",", ""))
    return {"True": True, "False": False}.get(text, text)
