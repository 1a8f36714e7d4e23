"""Builds the sidecar, rankN.tracekit.json, which holds what the process knows and no snapshot or trace does."""

from __future__ import annotations

import json
import os
import platform
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tracekit._version import __version__
from tracekit.formats import SIDECAR_FORMAT, SIDECAR_VERSION
from tracekit.record import machine
from tracekit.record.deepspeed_config import GivenConfig, storable
from tracekit.record.owners import Owners

# These are the only environment variables that are stored.
_STORED_VARIABLES = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_HIP_ALLOC_CONF",
)
_LIBRARIES = ("torch", "deepspeed", "transformers", "accelerate", "lightning", "pytorch_lightning", "peft")


class RankInfo(NamedTuple):
    rank: int
    world_size: int | None
    local_world_size: int | None


@dataclass(frozen=True)
class Occasion:
    """Why the files are written and, at an out-of-memory error, what failed."""

    name: str  # It is "oom", "steps", "exit" or "sigterm".
    gpu_index: int | None = None
    failed_request_bytes: int | None = None

    @property
    def device(self) -> str:
        return "cpu" if self.gpu_index is None else f"cuda:{self.gpu_index}"


def _first_number(*variables: str) -> int | None:
    for name in variables:
        if os.environ.get(name, "").isdecimal():
            return int(os.environ[name])
    return None


def find_rank(earlier: RankInfo | None = None) -> RankInfo:
    """Returns the process's rank and the job's size. `earlier` is kept if the process group has been destroyed."""
    local = _first_number("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return RankInfo(torch.distributed.get_rank(), torch.distributed.get_world_size(), local)
    if earlier and earlier.world_size:
        return earlier
    rank = _first_number("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID", "LOCAL_RANK") or 0
    return RankInfo(rank, _first_number("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"), local)


def launcher_of(environment: Mapping[str, str]) -> str | None:
    """Names the launcher that started this process, by the variables that each one sets.

    accelerate starts its ranks through torchrun or DeepSpeed, and Slurm can start any of them, hence the order.
    """
    if "ACCELERATE_DYNAMO_MODE" in environment or "ACCELERATE_CONFIG_DS_FIELDS" in environment:
        return "accelerate"
    if "TORCHELASTIC_RUN_ID" in environment:
        return "torchrun"
    if "CROSS_SIZE" in environment and "LOCAL_SIZE" in environment:
        return "deepspeed" if environment["CROSS_SIZE"] == "1" else "deepspeed-multinode"
    if "SLURM_PROCID" in environment:
        return "slurm"
    return None


def sidecar_text(
    rank_info: RankInfo,
    occasion: Occasion,
    owners: Owners | None,
    launcher: str | None,
    given: GivenConfig | None,
    peaks: dict[str, int],
    walks: list[dict[str, Any]],
) -> str:
    sidecar = {
        "format": SIDECAR_FORMAT,
        "version": SIDECAR_VERSION,
        **rank_info._asdict(),
        "written_at": occasion.name,
        "device": occasion.device,
        "platform": sys.platform,
        "versions": _versions(),
        "environment": {name: os.environ[name] for name in _STORED_VARIABLES if name in os.environ},
        "failed_request_bytes": occasion.failed_request_bytes,
        "gpu": {} if occasion.gpu_index is None else machine.describe_gpu(occasion.gpu_index) | peaks,
        "host": machine.describe_host(),
        **_owner_keys(owners, occasion.device),
        "walks": walks,
    }
    if owners is not None and owners.model is not None:
        sidecar["model"] = owners.model
    if launcher is not None:
        sidecar["launcher"] = launcher
    if given is not None:
        sidecar["deepspeed_config_as_given"] = {"config": storable(given.config), "path": given.path}
    return json.dumps(sidecar)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "tracekit": __version__}
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(version)
    return versions


def _owner_keys(owners: Owners | None, device: str) -> dict[str, Any]:
    if owners is None:
        return {"deepspeed_config": None, "trained_parameters": None, "owners_time_ns": None, "owners": []}
    config = owners.deepspeed_config
    return {
        "deepspeed_config": None if config is None else storable(config),
        "trained_parameters": owners.trained_parameters,
        "owners_time_ns": owners.time_ns,
        "owners": [
            {"address": address, "bytes": size, "category": category, "name": name}
            for (block_device, address), (size, category, name) in owners.blocks.items()
            if block_device == device
        ],
    }
