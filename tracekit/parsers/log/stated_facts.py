"""What a log states about the job: its versions, its ranks, its model and its arguments."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tracekit.evidence.job import FactSource, JobFacts, Shapes
from tracekit.parsers.log import printed_config
from tracekit.parsers.log.handlers import COUNT, NUMBER, Handlers, gibibytes

_HANDLERS = Handlers()

# A model's config is printed as JSON, one key to a line.
_MODEL_KEYS = {
    "hidden": ("hidden_size", "d_model", "n_embd"),
    "layers": ("num_hidden_layers", "num_layers", "n_layer"),
    "more_layers": ("num_decoder_layers",),
    "vocabulary": ("vocab_size",),
    "heads": ("num_attention_heads", "num_heads", "n_head"),
}
_ALL_MODEL_KEYS = [key for keys in _MODEL_KEYS.values() for key in keys]
_MODEL_KEY = rf'^[^{{]{{0,60}}"({"|".join(_ALL_MODEL_KEYS)})": (\d{{1,7}}),?\s*$'
# Arguments are printed as a command line, a dataclass, a dict or a dotted table.
_VALUE = r"['\"]?(?:[=:,]| \.{2,80})? ?['\"]?([1-9]\d{0,7})\b"
_SEQUENCE_LENGTH = rf"\b(?:(?:max_seq|seq|sequence|cutoff|model_max|max)_len(?:gth)?|block_size){_VALUE}"
_CONFIG_TRIGGERS = frozenset(printed_config.TRIGGERS)
# Only DeepSpeed's engine prints these, so they never come before it starts.
_ENGINES_TRIGGERS = _CONFIG_TRIGGERS | {"CPU Virtual", "DeepSpeed info", "partition count", "arithmetic capability"}
# This is chosen. A failed request is compared with products of these lengths, and many would match it by chance.
_MAX_SEQUENCE_LENGTHS = 4


def triggers() -> list[str]:
    return [*printed_config.TRIGGERS, *_HANDLERS.triggers]


def may_precede_start_up(triggers: Sequence[str]) -> bool:
    """Tells whether a line may state a model or an argument, which a job prints before its engine starts."""
    return _ENGINES_TRIGGERS.isdisjoint(triggers) and any(map(_HANDLERS.handles, triggers))


class StatedFacts:
    """Collects one run's `JobFacts`.

    Where a log states something twice the later one counts, except for the dimensions of its first model.
    """

    def __init__(self) -> None:
        self._config = printed_config.PrintedConfig()
        self._stated: dict[str, Any] = {}  # These become the fields of `JobFacts` of the same names.
        self._dimensions: dict[str, int] = {}
        self._sequence_lengths: dict[int, None] = {}

    @property
    def needs_every_line(self) -> bool:
        return self._config.in_block

    def feed(self, line: str, triggers: Sequence[str]) -> None:
        if self.needs_every_line or not _CONFIG_TRIGGERS.isdisjoint(triggers):
            self._config.feed(line)
        _HANDLERS.dispatch(self, line, triggers)

    def facts(self, path: Path) -> JobFacts:
        size = self._dimensions.get
        shapes = Shapes(
            size("batch"), size("evaluation_batch"), tuple(self._sequence_lengths), size("vocabulary"), size("heads")
        )
        return JobFacts().with_defaults(
            FactSource.LOG,
            **self._stated,
            config=self._config.config(path),
            hidden_size=size("hidden"),
            rough_parameters=self._rough_parameters(),
            shapes=None if shapes == Shapes() else shapes,
        )

    def _rough_parameters(self) -> int | None:
        """Estimates the parameter count as for a plain transformer: 12 x hidden^2 a layer, and the embedding."""
        size = self._dimensions
        if not size.get("hidden") or "layers" not in size:
            return None
        layers = size["layers"] + size.get("more_layers", 0)
        return (12 * layers * size["hidden"] + size.get("vocabulary", 0)) * size["hidden"]

    @_HANDLERS.on("CPU Virtual", rf"CPU Virtual Memory:\s+used = {NUMBER} GB, percent = {NUMBER}%")
    def _host_memory(self, match: re.Match[str]) -> None:
        used, percent = gibibytes(match[1]), float(match[2])
        if used >= self._stated.get("host_used", 0) and percent:
            self._stated.update(host_used=used, host_total=round(used / percent * 100))

    @_HANDLERS.on("DeepSpeed info", r"DeepSpeed info: version=(\d[\w.]{0,20})")
    def _version(self, match: re.Match[str]) -> None:
        self._stated["deepspeed_version"] = match[1]

    @_HANDLERS.on("world_size", r"(?:dist_world_size=|:print\]\s+world_size \.+ )(\d{1,7})\b")
    def _world_size(self, match: re.Match[str]) -> None:
        self._stated["world_size"] = int(match[1]) or None

    @_HANDLERS.on("num_local_procs", r"num_local_procs=(\d{1,4})")
    def _ranks_per_host(self, match: re.Match[str]) -> None:
        self._stated["ranks_per_host"] = int(match[1]) or None

    @_HANDLERS.on("partition count", r"partition count \[(\d{1,7})[\d, ]*\] and sizes ?\[([^\[\]]*)\]")
    def _partitions(self, match: re.Match[str]) -> None:
        shards = sum(map(int, re.findall(rf"\({COUNT},", match[2])))
        self._stated["parameters"] = self._stated.get("parameters") or shards * int(match[1]) or None

    @_HANDLERS.on("trainable param", r"(?:Number of trainable parameters =|trainable params:) (\d[\d,]{0,18})")
    def _parameters(self, match: re.Match[str]) -> None:
        self._stated["parameters"] = int(match[1].replace(",", "")) or None

    @_HANDLERS.on("arithmetic capability", r"created with (\w{1,20}) arithmetic capability")
    def _adam_build(self, match: re.Match[str]) -> None:
        self._stated["scalar_adam"] = match[1] == "scalar"

    @_HANDLERS.on("expandable_segments: memory", "expandable_segments: memory mapping failed")
    def _expandable_segments(self, _: re.Match[str]) -> None:
        self._stated["expandable_segments"] = True

    @_HANDLERS.on("expandable_segments not", "expandable_segments not supported")
    def _no_expandable_segments(self, _: re.Match[str]) -> None:
        self._stated["lacks_expandable_segments"] = True

    @_HANDLERS.on([f'"{key}":' for key in _ALL_MODEL_KEYS], _MODEL_KEY)
    def _model_dimension(self, match: re.Match[str]) -> None:
        for dimension, names in _MODEL_KEYS.items():
            if match[1] in names:
                self._dimensions.setdefault(dimension, int(match[2]))

    @_HANDLERS.on("per device =", r"Instantaneous batch size per device = ([1-9]\d{0,7})\b")
    @_HANDLERS.on("per_device_", f"per_device_train_batch_size{_VALUE}")
    @_HANDLERS.on("micro_batch_size", rf"\bmicro_batch_size{_VALUE}")
    def _batch(self, match: re.Match[str]) -> None:
        self._dimensions["batch"] = int(match[1])

    @_HANDLERS.on("per_device_", f"per_device_eval_batch_size{_VALUE}")
    @_HANDLERS.on("  Batch size =", r"  Batch size = ([1-9]\d{0,7})\b")
    def _evaluation_batch(self, match: re.Match[str]) -> None:
        self._dimensions["evaluation_batch"] = int(match[1])

    @_HANDLERS.on(["seq_len", "sequence_len", "cutoff_len", "max_len", "block_size"], _SEQUENCE_LENGTH)
    def _sequence_length(self, match: re.Match[str]) -> None:
        if len(self._sequence_lengths) < _MAX_SEQUENCE_LENGTHS:
            self._sequence_lengths[int(match[1])] = None
