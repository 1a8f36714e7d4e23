"""The sidecar that `tracekit record` writes for each rank."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tracekit import capture as c
from tracekit.categories import MEANINGS
from tracekit.ds_config import DeepSpeedConfig
from tracekit.logged import Job, OomMessage
from tracekit.parsers.config import settings_of
from tracekit.parsers.versions import check_version
from tracekit.record.formats import SIDECAR_FORMAT, SIDECAR_VERSION
from tracekit.sidecar import Sidecar

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 50)]
_Device = Annotated[str, msgspec.Meta(pattern=r"^[a-z]+(:\d+)?$")]


class _Owner(msgspec.Struct):
    address: Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
    bytes: _Count
    category: str
    name: str


class _Process(msgspec.Struct):
    pid: _Count
    bytes: _Count


class _Gpu(msgspec.Struct):
    name: str | None = None
    capacity_bytes: _Count | None = None
    memory_fraction: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    free_bytes: _Count | None = None
    allocated_bytes: _Count | None = None
    reserved_bytes: _Count | None = None
    outside_torch_bytes: _Count | None = None
    other_processes: list[_Process] = []


class _Host(msgspec.Struct):
    total_bytes: _Count | None = None
    used_bytes: _Count | None = None
    peak_resident_bytes: _Count | None = None
    threads: _Count | None = None


class _File(msgspec.Struct):
    rank: _Count
    device: _Device
    world_size: _Count | None = None
    local_world_size: _Count | None = None
    versions: dict[str, str] = {}
    deepspeed_config: dict[str, Any] | None = None
    trained_parameters: _Count | None = None
    failed_request_bytes: Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)] | None = None
    gpu: _Gpu = msgspec.field(default_factory=_Gpu)
    host: _Host = msgspec.field(default_factory=_Host)
    owners_time_ns: Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)] | None = None
    owners: list[_Owner] = []


def sidecar_rank(opening: str) -> int | None:
    """The rank, if this is a sidecar."""
    if not re.match(rf'\s*\{{[^{{}}]*"format"\s*:\s*"{SIDECAR_FORMAT}"', opening):
        return None
    rank = re.search(r'"rank"\s*:\s*(\d{1,9})', opening)
    return int(rank[1]) if rank else 0


def read_sidecar(path: Path, text: str) -> Sidecar:
    file = check_version(path, text, SIDECAR_VERSION, _File, "sidecar")
    version, document = file.versions.get("deepspeed"), file.deepspeed_config
    # A category from a later release is left to the rules.
    owners = list({owner.address: owner for owner in file.owners if owner.category in MEANINGS}.values())
    return Sidecar(
        path=path,
        rank=file.rank,
        job=Job(
            deepspeed=version if document else None,
            config=DeepSpeedConfig(path, settings_of(document), version, document) if document else None,
            world_size=file.world_size or None,
            ranks_per_host=file.local_world_size or None,
            parameters=file.trained_parameters or None,
            host_used=file.host.used_bytes,
            host_resident=file.host.peak_resident_bytes,
            host_total=file.host.total_bytes,
            threads=file.host.threads,
            versions=file.versions,
        ),
        owners=c.table(
            c.OWNERS,
            device=[file.device] * len(owners),
            address=[owner.address for owner in owners],
            size=[owner.bytes for owner in owners],
            category=[owner.category for owner in owners],
            owner=[owner.name for owner in owners],
            time_ns=[file.owners_time_ns] * len(owners),
        ),
        device=file.device,
        gpu_model=file.gpu.name,
        capacity=file.gpu.capacity_bytes,
        failure=_failure(file),
    )


def _failure(file: _File) -> OomMessage | None:
    gpu = file.gpu
    if not file.failed_request_bytes:
        return None
    known = gpu.allocated_bytes is not None and gpu.reserved_bytes is not None
    reserved = gpu.reserved_bytes or 0
    return OomMessage(
        request=file.failed_request_bytes,
        rank=file.rank,
        device=file.device,
        capacity=gpu.capacity_bytes,
        free=gpu.free_bytes,
        allowed=int(gpu.memory_fraction * gpu.capacity_bytes) if gpu.memory_fraction and gpu.capacity_bytes else None,
        allocated=gpu.allocated_bytes,
        cached=max(0, reserved - (gpu.allocated_bytes or 0)) if known else None,
        this_process=None if gpu.outside_torch_bytes is None else reserved + gpu.outside_torch_bytes,
        other_processes=tuple((process.pid, process.bytes) for process in gpu.other_processes),
    )
