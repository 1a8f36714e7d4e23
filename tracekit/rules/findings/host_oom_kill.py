"""A process of the job was killed by signal 9."""

from __future__ import annotations

from tracekit import advice, sizing
from tracekit.device import Device
from tracekit.rules.findings.finding import Check, Claim
from tracekit.units import format_bytes, plural

_EXPLANATION = """\
A launcher reports exit code -9, with no Python error, and the GPUs may have had room. The usual sender
is the kernel, when the host or the job's cgroup runs out of RAM. Only a line from the kernel, Slurm
or Kubernetes proves it; without one the finding says "probably". It is not raised for a job
that Slurm cancelled.

Offload moves 16 to 20 bytes a parameter to the host, and up to 28 have been reported, with the peak
in the first optimizer step. Without zero.Init every rank also loads the whole model into host memory."""

_LITTLE = 0.1


def _on_device(device: Device) -> Claim | None:
    kill, job = device.log.kill if device.log else None, device.job
    if kill is None or kill.cancelled:
        return None
    evidence = [f"{kill.proof} reports it" if kill.proof else "signal 9 alone does not say who sent it"]
    if kill.resident:
        evidence.append(f"the process held {format_bytes(kill.resident)}, pinned memory included")
    if job.host_used and job.host_total:
        evidence.append(f"the log shows up to {format_bytes(job.host_used)} of {format_bytes(job.host_total)} in use")
    if device.expectation and (needs := sizing.host_range(device.expectation.plan))[0]:
        ranks = job.ranks_per_host or 1
        least, most = (format_bytes(size * ranks) for size in needs)
        evidence.append(f"offload needs an estimated {least} to {most} for {plural(ranks, 'rank')}")
    fixes = advice.for_host(device.settings)
    if not kill.proof:
        fixes.append("confirm it on that machine: dmesg -T | grep -i 'killed process'")
    who = "A process" if kill.rank is None else f"Rank {kill.rank}"
    title = f"{who} was killed: {'' if kill.proof else 'probably '}the host ran out of memory"
    if not kill.proof and job.host_used and job.host_total and job.host_used < _LITTLE * job.host_total:
        title = f"{who} was killed with the host's memory nearly empty: a container's limit, or another sender"
        fixes = [fixes[-1], "if it was a limit, raise the job's (Slurm's --mem, or the container's)"]
    return Claim("error", title, tuple(evidence), tuple(fixes), rank=kill.rank)


CHECK = Check("host-oom-kill", "A process was killed by signal 9", _EXPLANATION, _on_device)
