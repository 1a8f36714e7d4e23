"""A process of the job was killed by signal 9."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tracekit.device import Device
from tracekit.findings import needs
from tracekit.findings.finding import Check, Claim
from tracekit.fix_catalogue import for_evidence, for_logs, for_room
from tracekit.fix_catalogue.fix import Fix
from tracekit.fixes import candidates
from tracekit.fixes.for_host import OffloadedJob, offloaded_job
from tracekit.prose import plural
from tracekit.units import format_bytes
from tracekit.whatif import host
from tracekit.whatif.host import HostMemory

_EXPLANATION = """\
A launcher reports exit code -9, with no Python error, and the GPUs may have had room. The usual sender
is the kernel, when the host or the job's cgroup runs out of RAM. Only a line from the kernel, Slurm,
LSF, PBS, Kubernetes or Ray proves it; without one the finding says "probably". It is not raised for a
job that Slurm cancelled, nor for the ranks that a launcher kills after another has failed.

Offload moves 16 to 22 bytes a parameter to the host, with the peak in the first optimizer step, and torch
rounds each pinned block up to a power of two. Where the model's size is known, the finding gives that account for
the machine, and what each fix saves. Without zero.Init every rank also loads the whole model into host memory."""

# With less than this share of its memory in use, the host itself was not full. It is chosen.
_NEARLY_EMPTY = 0.1
_LOADING_WEIGHTS = re.compile("(?i)loading .*(checkpoint|weights|pipeline)")


def _on_device(device: Device) -> Claim | None:
    kill, job = device.log.kill if device.log else None, device.facts
    if kill is None:
        return None
    evidence = [f"{kill.proof} reports it" if kill.proof else "signal 9 alone does not say who sent it"]
    if kill.during:
        evidence.append(f'it was in the middle of "{kill.during}"')
    if kill.resident:
        evidence.append(f"the process held {format_bytes(kill.resident)}, pinned memory included")
    if job.host_used and job.host_total:
        evidence.append(f"the log shows up to {format_bytes(job.host_used)} of {format_bytes(job.host_total)} in use")
    if kill.largest_processes:
        evidence.append(_largest(kill.largest_processes))
    fixes = candidates.for_host(device.facts)
    wont_help: tuple[str, ...] = ()
    if offloaded := offloaded_job(device):
        evidence += _account(offloaded.need)
        fixes = _fixes(offloaded, fixes)
        wont_help = ("a smaller micro-batch, or checkpointing (they save GPU memory only)",)
    if kill.during and _LOADING_WEIGHTS.search(kill.during):
        fixes.insert(-1, for_logs.LOAD_WITHOUT_A_COPY())
    if kill.is_loader_worker:
        fixes.insert(0, for_logs.FEWER_WORKERS())
    if not kill.proof:
        fixes.append(for_evidence.CONFIRM_THE_KILL())
    process = "A DataLoader's worker" if kill.is_loader_worker else "A process"
    who = process if kill.rank is None else f"Rank {kill.rank}"
    title = f"{who} was killed: {'' if kill.proof else 'probably '}the host ran out of memory"
    if not kill.proof and job.host_used and job.host_total and job.host_used < _NEARLY_EMPTY * job.host_total:
        title = f"{who} was killed with the host's memory nearly empty: a container's limit, or another sender"
        fixes = [fixes[-1], for_room.RAISE_THE_LIMIT()]
    return Claim("error", title, evidence, fixes, wont_help, rank=kill.rank)


def _largest(processes: Sequence[tuple[str, int]]) -> str:
    """Names the command that holds most. Ray titles each worker with the task that it is running."""
    sizes: dict[str, list[int]] = {}
    for command, size in processes:
        sizes.setdefault(command, []).append(size)
    command, held = max(sizes.items(), key=lambda entry: sum(entry[1]))
    return f"of the largest processes, {len(held)} in {command} held {format_bytes(sum(held))}"


def _account(need: HostMemory) -> list[str]:
    """Says what a step needs of the machine, and what that is made of."""
    total = f"a step needs an estimated {format_bytes(need.machine_peak)} for {plural(need.ranks, 'rank')}"
    if need.ram and need.fits is False:
        total += f", which is {format_bytes(need.machine_peak - need.ram)} more than the machine has"
    elif need.fits:
        total += ", so something else filled the machine: loading the model, a checkpoint, or the data"
    parts = (f"{host.in_words(name)} {format_bytes(need.ranks * size)}" for name, size in need.by_category.items())
    return [total, ", ".join(parts)]


def _fixes(offloaded: OffloadedJob, general: list[Fix]) -> list[Fix]:
    """Puts fixes with figures in place of the general ones on offload, and last where offload is not the cause."""
    on_offload = (for_room.WEIGHTS_OFF_THE_HOST, for_room.OPTIMIZER_OFF_THE_HOST)
    others = [fix for fix in general if fix.kind not in on_offload]
    return [*others, *offloaded.fixes()] if offloaded.need.fits else [*offloaded.fixes(), *others]


CHECK = Check("host-oom-kill", "A process was killed by signal 9", _EXPLANATION, on_device=_on_device, needs=needs.LOG)
