"""DeepSpeed's JSON configuration."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path
from typing import Any

from tracekit.capture import DeepSpeedConfig
from tracekit.errors import TracekitError

_MARKERS = ("zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu")


def read_config(path: Path, text: str) -> DeepSpeedConfig | None:
    """The settings, or None for JSON of another kind."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        if re.search(r'"zero_optimization"\s*:', text):
            raise TracekitError(
                path, f"the DeepSpeed config is not valid JSON ({error})", "Correct it, or leave it out"
            ) from error
        return None
    if not isinstance(document, dict) or not any(marker in document for marker in _MARKERS):
        return None
    zero = document.get("zero_optimization", {})
    if not isinstance(zero, dict):
        zero = {"stage": int(zero is True)}  # the oldest spelling is a bare boolean
    stage = _count(zero.get("stage", 0))
    overlap = zero.get("overlap_comm", stage == 3)
    return DeepSpeedConfig(
        path=path,
        stage=stage,
        micro_batch=_count(document.get("train_micro_batch_size_per_gpu")),
        reduce_bucket_size=_count(zero.get("reduce_bucket_size", 5e8)),
        overlap_comm=overlap if isinstance(overlap, bool) else None,
        offload_optimizer=_offloads(zero.get("offload_optimizer")) or zero.get("cpu_offload") is True,
        offload_param=_offloads(zero.get("offload_param")) or zero.get("cpu_offload_param") is True,
        max_live_parameters=_stage3_limit(zero, "max_live_parameters"),
        max_reuse_distance=_stage3_limit(zero, "max_reuse_distance"),
    )


def _count(value: object) -> int | None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 2**63:
        return None
    return math.floor(value)


def _offloads(block: object) -> bool:
    return isinstance(block, dict) and block.get("device") in ("cpu", "nvme")


def _stage3_limit(zero: dict[str, Any], key: str) -> int | None:
    return _count(zero.get(f"stage3_{key}", zero.get(key, 1e9)))
