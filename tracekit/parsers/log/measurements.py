"""What a log has measured: memory readings, throughput, skipped steps and nvidia-smi's processes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tracekit.evidence.log import GpuProcess, Log, Rates, Reading
from tracekit.evidence.series import SeriesBuilder
from tracekit.parsers.bounds import IMPOSSIBLE_BYTES
from tracekit.parsers.log.handlers import COUNT, MAX_KEPT, NUMBER, Handlers, gibibytes
from tracekit.parsers.log.lines import without_prefix
from tracekit.parsers.log.progress import Progress
from tracekit.parsers.log.skimmer import Skimmer
from tracekit.parsers.log.timers import Timers
from tracekit.privacy import masked
from tracekit.units import GIB, MIB

_HANDLERS = Handlers()

# These limits are chosen, not measured.
_PREVIOUS_LINE_CHARACTERS = 400  # searched for a reading's label
_LABEL_CHARACTERS = 60  # so that a label fits in a sentence
# If this many steps follow the last reading and none precedes it, readings are of set-up unless a label says otherwise.
_STEPS_AFTER_SETUP = 2

_LOGGER_PREFIX = re.compile(r"^.*\[(INFO|WARNING)\] \[[^\]]*\] (\[Rank \d+\] )?|^.*(it/s|s/it)[^\]]*\]")
# A row of nvidia-smi's table of processes gives the GPU, the process id and the MiB in use.
_PROCESS_ROW = (
    r"\|\s+(\d{1,3})\s+(?:(?:N/A|\d+)\s+(?:N/A|\d+)\s+)?(\d{1,9})\s+(?:C|C\+G|M\+C)"
    r"\s.{0,200}\s(?:(\d{1,9})MiB|N/A)\s{1,20}\|"
)
# Megatron's older releases say "cached" for reserved.
_MEGATRON_MEMORY = (
    rf"(?:after (\d{{1,9}}) iterations\)? )?memory \(MB\) \| allocated: {NUMBER} \| max allocated: {NUMBER} \| "
    rf"\w{{1,9}}: [\d.]{{1,30}} \| max \w{{1,9}}: {NUMBER}"
)
# The Trainer rounds to four digits, so a large rate has an exponent.
_RATE = r"(\d{1,9}(?:\.\d{1,20})?(?:e[+-]\d\d)?)"
_TRAINERS_TOKENS = rf"(?:.{{0,200}}train_tokens_per_second['\"]?: '?{_RATE})?"
# These are the labels that DeepSpeed and Megatron give their readings while they build the model and its optimizer.
_SETUP_LABEL = re.compile(
    r"(?i)initiali[sz]|creating fp\d\d|param group|bf16_ ?optimizer|DeepSpeed Engine|build|Init\b|from_pretrained"
    r"|(model|optimizer) (load|creat|set)|(load|creat)\w* (the )?(model|optimizer)"
)
_END_OF_SETUP = "After initializing ZeRO optimizer"
_STEP_NUMBER = re.compile(r"(?i)(?:step|iter|iteration|batch)[ =:#_]{0,3}(\d{1,9})")
_STEP_LABEL = re.compile(r"(?i)forward|backward|fwd|bwd|step|iter|epoch|batch|loss|throughput")


def triggers() -> list[str]:
    return _HANDLERS.triggers


class Measurements:
    """Collects one run's measurements into its `Log`."""

    def __init__(self, log: Log, skimmer: Skimmer, progress: Progress, timers: Timers) -> None:
        self._log = log
        self._skimmer = skimmer
        self._progress = progress
        self._trainer_metrics: dict[str, int] = {}
        self._timers = timers
        self._memory = SeriesBuilder("the log's memory readings")
        self._old_allocated = 0
        self._smi_tables = 0
        self._overflow_rank: str | None = None
        self._has_read_in_training = False
        self._global_step: int | None = None

    def feed(self, line: str, triggers: Sequence[str]) -> None:
        _HANDLERS.dispatch(self, line, triggers)

    def finish(self) -> None:
        log = self._log
        if self._progress.steps >= _STEPS_AFTER_SETUP and not self._has_read_in_training:
            log.readings = [
                one if _STEP_LABEL.search(one.label) else replace(one, in_setup=True) for one in log.readings
            ]
        log.readings += self._trainer_readings("gpu")
        if (memory := self._memory.finish()) and memory.rows["step"].n_unique() > 1:
            log.series += (memory,)

    def host_resident(self) -> int | None:
        """Returns the most host memory that the Hugging Face Trainer reported, in bytes."""
        return max((reading.peak for reading in self._trainer_readings("cpu")), default=None)

    def after_setup(self) -> int | None:
        """Returns the bytes that were allocated once DeepSpeed had made its optimizer."""
        return next((one.allocated for one in reversed(self._log.readings) if _END_OF_SETUP in one.label), None)

    def _trainer_readings(self, side: str) -> Iterator[Reading]:
        """Yields a reading for each of the Trainer's stages, from its deltas. `side` is "cpu" or "gpu"."""
        level = self._trainer_metrics.get(f"before_init_mem_{side}", 0)
        for stage in ("init", "train", "eval", "test"):
            if (change := self._trainer_metrics.get(f"{stage}_mem_{side}_alloc_delta")) is not None:
                level = max(0, level + change)
                peak = level + max(0, self._trainer_metrics.get(f"{stage}_mem_{side}_peaked_delta", 0))
                yield Reading(f"the Trainer's {stage} stage", level, peak, in_setup=stage == "init")

    def _add_reading(self, reading: Reading) -> None:
        """Keeps a reading. Of a long log's earlier ones, only that with the highest peak stays."""
        readings = self._log.readings
        readings.append(replace(reading, step=(step := self._step_of(reading))))
        if step and not reading.in_setup:
            self._memory.add_row(step=step, allocated_bytes=reading.peak, reserved_bytes=reading.reserved)
        self._has_read_in_training |= self._progress.has_trained
        if len(readings) > 2 * MAX_KEPT:
            readings[:-MAX_KEPT] = [max(readings[:-MAX_KEPT], key=lambda one: (not one.in_setup, one.peak))]

    def _step_of(self, reading: Reading) -> int | None:
        """Returns the step that a reading's label names, or else the latest step that the log has shown."""
        if numbers := _STEP_NUMBER.findall(reading.label):
            return int(numbers[-1])
        return self._global_step or self._timers.count or self._progress.step_number

    @_HANDLERS.on("global_step", r"\bglobal_step['\"]?[ =:]{1,3}(\d{1,9})")
    def _step_number(self, match: re.Match[str]) -> None:
        self._global_step = int(match[1])

    @_HANDLERS.on("Max_MA", rf"\bMA {NUMBER} GB\s+Max_MA {NUMBER} GB\s+CA {NUMBER} GB(?:\s+Max_CA {NUMBER} GB)?")
    def _see_memory_usage(self, match: re.Match[str]) -> None:
        above = masked(self._skimmer.previous())[-_PREVIOUS_LINE_CHARACTERS:]
        label = without_prefix(_LOGGER_PREFIX.sub("", above)).strip()[-_LABEL_CHARACTERS:]
        allocated, peak, reserved, most = (gibibytes(figure or "0") for figure in match.groups())
        # Max_CA is rounded to whole GiB, so it says something only where it is clearly above CA.
        reserved = most if most - reserved > GIB / 2 else reserved
        in_setup = bool(_SETUP_LABEL.search(label)) and not _STEP_LABEL.search(label)
        self._add_reading(Reading(f'"{label}"', allocated, peak, reserved, in_setup))

    @_HANDLERS.on("GigaBytes", rf"(Memory|Max Memory|Cache|Max cache) Allocated {NUMBER} GigaBytes")
    def _old_see_memory_usage(self, match: re.Match[str]) -> None:
        size, readings = gibibytes(match[2]), self._log.readings
        if match[1] == "Memory":
            self._old_allocated = size
        elif match[1] == "Max Memory":
            self._add_reading(Reading("see_memory_usage", self._old_allocated, size))
        elif readings:
            readings[-1] = replace(readings[-1], reserved=size)

    @_HANDLERS.on("MaxMemAllocated", rf"\bMemAllocated={NUMBER}GB, MaxMemAllocated={NUMBER}GB")
    def _throughput_memory(self, match: re.Match[str]) -> None:
        self._add_reading(Reading("one of DeepSpeed's progress lines", gibibytes(match[1]), gibibytes(match[2])))

    @_HANDLERS.on("SamplesPerSec", rf"\b(?:Curr)?SamplesPerSec={NUMBER}")
    def _samples_per_second(self, match: re.Match[str]) -> None:
        self._progress.add_steps()
        if float(match[1]):
            self._log.samples_per_second.append(float(match[1]))

    @_HANDLERS.on("GiB(", rf"(?:\bstep: {{1,9}}{COUNT} .{{0,200}})?\bmemory: {{1,4}}{NUMBER}GiB\({NUMBER}%\)")
    def _torchtitans_step(self, match: re.Match[str]) -> None:
        reserved, percent = gibibytes(match[2]), float(match[3])
        if match[1]:
            self._progress.update_counter(int(match[1]))
            self._memory.add_row(step=int(match[1]), reserved_bytes=reserved)
        if reserved > (self._log.reserved or 0) and percent:
            self._log.reserved, self._log.capacity = reserved, round(reserved / percent * 100)

    @_HANDLERS.on("tflops: ", r"\btps: (\d[\d,]{0,14}) {1,4}tflops: (\d[\d,]{0,9}\.\d{1,9})")
    def _torchtitans_rates(self, match: re.Match[str]) -> None:
        tokens, tflops = (float(figure.replace(",", "")) for figure in match.groups())
        self._log.rates.append(Rates(tokens=tokens, tflops=tflops))
        del self._log.rates[:-MAX_KEPT]

    @_HANDLERS.on("train_samples_per_second", rf"train_samples_per_second['\"]?\s*[:=]\s*'?{_RATE}{_TRAINERS_TOKENS}")
    def _trainers_rates(self, match: re.Match[str]) -> None:
        # Its table of metrics repeats the dict, with one figure on each line.
        if match[2] or not self._log.rates:
            self._log.rates = [Rates(float(match[1]), float(match[2]) if match[2] else None, counts_all_ranks=True)]

    @_HANDLERS.on("_mem_", r"\b(\w{1,20}_mem_[cg]pu\w{0,20})['\"]?\s*[:=]\s*(-?\d{1,15})(MB)?")
    def _trainer_metric(self, match: re.Match[str]) -> None:
        size = int(match[2]) * (MIB if match[3] else 1)
        # The table rounds down what the dict gives exactly.
        if abs(size) < IMPOSSIBLE_BYTES and (not match[3] or match[1] not in self._trainer_metrics):
            self._trainer_metrics[match[1]] = size

    @_HANDLERS.on("memory (MB) |", _MEGATRON_MEMORY)
    def _megatrons_memory(self, match: re.Match[str]) -> None:
        allocated, peak, reserved = (round(float(figure) * MIB) for figure in match.groups()[1:])
        label = f"iteration {match[1]}" if match[1] else "Megatron's report"
        self._add_reading(Reading(label, allocated, peak, reserved, in_setup=match[1] == "0"))

    @_HANDLERS.on(
        "memory/max_allocated", rf"max_allocated \(GiB\)': '?{NUMBER}(?:.{{0,40}}reserved \(GiB\)': '?{NUMBER})?"
    )
    def _axolotls_memory(self, match: re.Match[str]) -> None:
        peak = gibibytes(match[1])
        self._add_reading(Reading("axolotl's report", peak, peak, gibibytes(match[2]) if match[2] else None))

    @_HANDLERS.on("Skipping step", r"(?i)overflow(?:!| detected\.)? (?:Rank (\d+) )?Skipping step")
    def _overflow(self, match: re.Match[str]) -> None:
        if self._overflow_rank in (None, match[1] or ""):  # old releases have every rank say it
            self._overflow_rank = match[1] or ""
            self._log.overflows += 1
            self._timers.skip_next_step()

    @_HANDLERS.on("Processes:", r"\| Processes:")
    def _process_table(self, _: re.Match[str]) -> None:
        self._smi_tables += 1
        del self._log.processes[:-MAX_KEPT]

    @_HANDLERS.on([" C ", "C+G ", "M+C "], _PROCESS_ROW)
    def _process(self, match: re.Match[str]) -> None:
        size = int(match[3]) * MIB if match[3] else None
        self._log.processes.append(GpuProcess(int(match[1]), int(match[2]), size, self._smi_tables))
