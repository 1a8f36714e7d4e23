"""A job's output, line by line. Launchers and progress bars write around everything, so nothing is anchored."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from tracekit.logged import GpuProcess, Kill, Log, OomMessage, Reading
from tracekit.parsers import log_config
from tracekit.parsers.log_lines import plain, without_prefix
from tracekit.parsers.log_oom import oom_messages
from tracekit.parsers.source import Source
from tracekit.units import GIB, KIB, MIB

_LINE_CHARACTERS = 1 << 20
_SEARCHED_CHARACTERS = 4000  # at each end of a line, whose middle may be a launcher's endless arguments
_BATCH_LINES = 64
_STEPS_OF_A_SURVIVOR = 3  # other ranks may still report the step that failed
_MAX_KEPT = 5000  # of any one kind of line; a month's log must not fill the memory
_LOGGER_PREFIX = re.compile(r"^.*\[(INFO|WARNING)\] \[[^\]]*\] (\[Rank \d+\] )?|^.*(it/s|s/it)[^\]]*\]")
_OLD_TIMERS = {"forward": "fwd", "backward": "bwd", "backward_allreduce": "bwd_allreduce"}
_NUMBER = r"(\d{1,9}(?:\.\d+)?)"
_COUNT = r"(\d{1,15})"
_PROCESS_ROW = (
    r"\|\s+(\d{1,3})\s+(?:(?:N/A|\d+)\s+(?:N/A|\d+)\s+)?(\d{1,9})\s+(?:C|C\+G|M\+C)"
    r"\s.{0,200}\s(?:(\d{1,9})MiB|N/A)\s{1,20}\|"
)
_DIMENSIONS = {
    "hidden": ("hidden_size", "d_model", "n_embd"),
    "layers": ("num_hidden_layers", "num_layers", "n_layer"),
    "more_layers": ("num_decoder_layers",),
    "vocabulary": ("vocab_size",),
}

Handler = Callable[["_Reader", re.Match[str]], None]
_HANDLERS: list[tuple[str, re.Pattern[str], Handler]] = []


def read_log(path: Path, file: io.BufferedReader[Source]) -> Log:
    text = io.TextIOWrapper(file, "utf-8-sig", "replace")
    reader = _Reader(path)
    try:
        messages: dict[OomMessage | None, OomMessage] = {}
        for message in oom_messages(reader.watch(iter(lambda: text.readline(_LINE_CHARACTERS), ""))):
            messages.pop(message, None)  # a repeat counts where it last stands
            messages[message if len(messages) < _MAX_KEPT else None] = message
        reader.log.messages = tuple(messages.values())
    finally:
        text.detach()
    return reader.finish()


def _on(trigger: str, pattern: str) -> Callable[[Handler], Handler]:
    """`trigger` is a literal that a line must hold before `pattern` is tried on it."""

    def register(handler: Handler) -> Handler:
        _HANDLERS.append((trigger, re.compile(pattern), handler))
        return handler

    return register


def _gib(text: str) -> int:
    return round(float(text) * GIB)


class _Reader:
    def __init__(self, path: Path) -> None:
        self.log = Log(path)
        self._config = log_config.PrintedConfig()
        self._previous = ""
        self._dimensions: dict[str, int] = {}
        self._trainer: dict[str, int] = {}
        self._timers: dict[str, float] = {}
        self._old_allocated = 0
        self._tables = 0
        self._overflow_rank: str | None = None
        self._timer_rank: str | None = None
        self._steps = 0
        self._failed_after: int | None = None  # steps; unknown where the message wraps in its opening words
        self._cancelled = False

    def watch(self, lines: Iterator[str]) -> Iterator[str]:
        """Passes the lines on without their colour codes, and takes what it can from each."""
        triggers = [*log_config.TRIGGERS, *(trigger for trigger, _, _ in _HANDLERS)]
        # Most stretches of a log hold nothing, which is far cheaper to learn for many lines at once.
        while batch := list(islice(lines, _BATCH_LINES)):
            if plain(text := "".join(batch)) != text:
                text = "".join(batch := list(filter(None, map(plain, batch))))
            present = [trigger for trigger in triggers if trigger in text]
            for line in batch:
                if self._config.in_block or (present and any(trigger in line for trigger in present)):
                    self._search(line)
                if not line.isspace():
                    self._previous = line
            yield from batch

    def _search(self, line: str) -> None:
        if len(line) > 2 * _SEARCHED_CHARACTERS:
            line = f"{line[:_SEARCHED_CHARACTERS]} {line[-_SEARCHED_CHARACTERS:]}"
        self._config.feed(line)
        for trigger, pattern, handler in _HANDLERS:
            for match in pattern.finditer(line) if trigger in line else ():
                handler(self, match)

    def finish(self) -> Log:
        log, job, size = self.log, self.log.job, self._dimensions
        job.config, job.hidden_size = self._config.config(log.path), size.get("hidden")
        if job.hidden_size and "layers" in size:
            layers = size["layers"] + size.get("more_layers", 0)
            job.rough_parameters = (12 * layers * job.hidden_size + size.get("vocabulary", 0)) * job.hidden_size
        if self._failed_after is not None and self._steps - self._failed_after >= _STEPS_OF_A_SURVIVOR:
            log.messages = tuple(replace(message, survived=True) for message in log.messages)
        if self._cancelled and log.kill and not log.kill.proof:
            log.kill.cancelled = True
        log.readings += self._trainer_readings("gpu")
        job.host_resident = max((reading.peak for reading in self._trainer_readings("cpu")), default=None)
        return log

    def _trainer_readings(self, side: str) -> Iterator[Reading]:
        level = self._trainer.get(f"before_init_mem_{side}", 0)
        for stage in ("init", "train", "eval", "test"):
            if (change := self._trainer.get(f"{stage}_mem_{side}_alloc_delta")) is not None:
                level = max(0, level + change)
                peak = level + max(0, self._trainer.get(f"{stage}_mem_{side}_peaked_delta", 0))
                yield Reading(f"the Trainer's {stage} stage", level, peak)

    def _read(self, reading: Reading) -> None:
        readings = self.log.readings
        readings.append(reading)
        if len(readings) > 2 * _MAX_KEPT:
            readings[:-_MAX_KEPT] = [max(readings[:-_MAX_KEPT], key=lambda earlier: earlier.peak)]

    @_on("Max_MA", rf"\bMA {_NUMBER} GB\s+Max_MA {_NUMBER} GB\s+CA {_NUMBER} GB(?:\s+Max_CA {_NUMBER} GB)?")
    def _memory_usage(self, match: re.Match[str]) -> None:
        label = without_prefix(_LOGGER_PREFIX.sub("", self._previous[-400:])).strip()[-60:]
        allocated, peak, reserved, most = (_gib(figure or "0") for figure in match.groups())
        # Max_CA is rounded to whole GiB, so it says something only where it is clearly above CA.
        self._read(Reading(f'"{label}"', allocated, peak, most if most - reserved > GIB / 2 else reserved))

    @_on("GigaBytes", rf"(Memory|Max Memory|Cache|Max cache) Allocated {_NUMBER} GigaBytes")
    def _oldest_memory_usage(self, match: re.Match[str]) -> None:
        size, readings = _gib(match[2]), self.log.readings
        if match[1] == "Memory":
            self._old_allocated = size
        elif match[1] == "Max Memory":
            self._read(Reading("see_memory_usage", self._old_allocated, size))
        elif readings:
            readings[-1] = replace(readings[-1], reserved=size)

    @_on("MaxMemAllocated", rf"\bMemAllocated={_NUMBER}GB, MaxMemAllocated={_NUMBER}GB")
    def _throughput(self, match: re.Match[str]) -> None:
        self._read(Reading("a throughput report", _gib(match[1]), _gib(match[2])))

    @_on("SamplesPerSec", rf"\b(?:Curr)?SamplesPerSec={_NUMBER}")
    def _rate(self, match: re.Match[str]) -> None:
        self._steps += 1
        if float(match[1]):
            self.log.samples_per_second[_MAX_KEPT:] = [float(match[1])]

    @_on("Error", r"OutOfMemoryError|Error: .{0,40}out of memory|DefaultCPUAllocator|ALLOC_FAILED")
    @_on("out of memory", "out of memory")
    def _failure(self, _: re.Match[str]) -> None:
        self._failed_after = self._steps

    @_on("CPU Virtual", rf"CPU Virtual Memory:\s+used = {_NUMBER} GB, percent = {_NUMBER}%")
    def _host_memory(self, match: re.Match[str]) -> None:
        job, used = self.log.job, _gib(match[1])
        if used >= (job.host_used or 0) and float(match[2]):
            job.host_used, job.host_total = used, round(used / float(match[2]) * 100)

    @_on("_mem_", r"\b(\w{1,20}_mem_[cg]pu\w{0,20})['\"]?\s*[:=]\s*(-?\d{1,15})(MB)?")
    def _trainer_metric(self, match: re.Match[str]) -> None:
        size = int(match[2]) * (MIB if match[3] else 1)
        # The table rounds down what the dict gives exactly.
        if abs(size) < 1 << 50 and (not match[3] or match[1] not in self._trainer):
            self._trainer[match[1]] = size

    @_on("time (ms)", r"(?:(?:rank=|\[Rank )(\d+)\]? )?time \(ms\)((?: ?\| [^|:]{1,60}: \d{1,9}(?:\.\d+)?)+)")
    def _wall_clock(self, match: re.Match[str]) -> None:
        self._timer_rank = self._timer_rank or match[1]
        if match[1] not in (None, self._timer_rank):
            return
        for name, length in re.findall(r"\| ([^|:]+): ([\d.]+)", match[2]):
            # Not summed: a script's own timers may use the engine's names.
            if len(self._timers) < _MAX_KEPT:
                self._timers[_OLD_TIMERS.get(name, name)] = float(length)
        if "fwd" in self._timers and "step" in self._timers:  # a step's last line
            self._steps += 1
            if len(self.log.timers) < _MAX_KEPT:
                self.log.timers.append(self._timers)
            self._timers = {}

    @_on("Skipping step", r"(?i)overflow(?:!| detected\.)? (?:Rank (\d+) )?Skipping step")
    def _overflow(self, match: re.Match[str]) -> None:
        if self._overflow_rank in (None, match[1] or ""):  # old releases have every rank say it
            self._overflow_rank = match[1] or ""
            self.log.overflows += 1
            self.log.skipped.add(len(self.log.timers))

    @_on("cache flushes", rf"{_COUNT} pytorch allocator cache flushes since last step")
    def _cache_flushes(self, match: re.Match[str]) -> None:
        self.log.cache_flushes[_MAX_KEPT:] = [int(match[1])]

    @_on("DeepSpeed info", r"DeepSpeed info: version=(\d[\w.]{0,20})")
    def _version(self, match: re.Match[str]) -> None:
        self.log.job.deepspeed = match[1]

    @_on("world_size", r"(?:dist_world_size=|:print\]\s+world_size \.+ )(\d{1,7})\b")
    def _world_size(self, match: re.Match[str]) -> None:
        self.log.job.world_size = int(match[1]) or None

    @_on("num_local_procs", r"num_local_procs=(\d{1,4})")
    def _ranks_per_host(self, match: re.Match[str]) -> None:
        self.log.job.ranks_per_host = int(match[1]) or None

    @_on("partition count", r"partition count \[(\d{1,7})[\d, ]*\] and sizes ?\[([^\[\]]*)\]")
    def _partitions(self, match: re.Match[str]) -> None:
        shards = sum(map(int, re.findall(rf"\({_COUNT},", match[2])))
        self.log.job.parameters = self.log.job.parameters or shards * int(match[1]) or None

    @_on("trainable param", r"(?:Number of trainable parameters =|trainable params:) (\d[\d,]{0,18})")
    def _parameters(self, match: re.Match[str]) -> None:
        self.log.job.parameters = int(match[1].replace(",", "")) or None

    @_on("arithmetic capability", r"created with (\w{1,20}) arithmetic capability")
    def _adam_build(self, match: re.Match[str]) -> None:
        self.log.job.scalar_adam = match[1] == "scalar"

    @_on('": ', r'^[^{]{0,60}"(\w+)": (\d{1,7}),?\s*$')
    def _model_dimension(self, match: re.Match[str]) -> None:
        for dimension, names in _DIMENSIONS.items():
            if match[1] in names:
                self._dimensions.setdefault(dimension, int(match[2]))

    @_on("Processes:", r"\| Processes:")
    def _process_table(self, _: re.Match[str]) -> None:
        self._tables += 1
        del self.log.processes[:-_MAX_KEPT]

    @_on(" C ", _PROCESS_ROW)
    @_on("C+G ", _PROCESS_ROW)
    @_on("M+C ", _PROCESS_ROW)
    def _process(self, match: re.Match[str]) -> None:
        size = int(match[3]) * MIB if match[3] else None
        self.log.processes.append(GpuProcess(int(match[1]), int(match[2]), size, self._tables))

    @_on("-9", r"(?:return code = |exitcode\s*: )-9\b(?:\) local_rank: (\d{1,7}))?")
    def _killed(self, match: re.Match[str]) -> None:
        kill = self.log.kill = self.log.kill or Kill()
        summary = re.search(r"\brank\s*: (\d{1,7}) \(local_rank", self._previous[:400])
        if summary or (match[1] and kill.rank is None):
            kill.rank = int(summary[1] if summary else match[1])

    @_on("SIGKILL", r"Signal 9 \(SIGKILL\) received|died with <Signals\.SIGKILL|terminated with signal SIGKILL")
    @_on("Killed", r"^Killed\s*$|: line \d+:\s+\d+ Killed\b|killed by signal: Killed")
    @_on("137", r"(?i)(?:exit ?code|return code|exit status)[\s:=]{1,12}137\b")
    def _killed_unnumbered(self, _: re.Match[str]) -> None:
        self.log.kill = self.log.kill or Kill()

    @_on("Killed process", r"(?i)(?:out of memory: Killed process|Killed process \d+ \S{1,40} total-vm)(.*)")
    def _killed_by_kernel(self, match: re.Match[str]) -> None:
        kill = self.log.kill = self.log.kill or Kill()
        kill.proof = "the kernel"
        kill.resident = sum(map(int, re.findall(rf"(?:anon|shmem)-rss:{_COUNT}kB", match[1]))) * KIB or None

    @_on("OOMKilled", r"Reason:\s+OOMKilled")
    def _killed_by_kubernetes(self, _: re.Match[str]) -> None:
        kill = self.log.kill = self.log.kill or Kill()
        kill.proof = kill.proof or "Kubernetes"

    @_on("kill event", r"oom[-_]kill event")
    def _killed_by_slurm(self, _: re.Match[str]) -> None:
        kill = self.log.kill = self.log.kill or Kill()
        kill.proof = kill.proof or "Slurm"

    @_on("DUE TO", r"CANCELLED AT \S+ DUE TO (TIME LIMIT|PREEMPTION|JOB REQUEUE)")
    def _cancelled_by_slurm(self, _: re.Match[str]) -> None:
        self._cancelled = True
