"""The report on a search for settings."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

from tracekit.fixes.instructions import Instruction
from tracekit.frameworks.deepspeed import config_keys
from tracekit.report.blocks import Advice, Headline, Row, Screen, Table
from tracekit.report.screens.whatif import VERDICT_SEVERITIES
from tracekit.runs.tuning import TuneAnswer, label
from tracekit.units import GIB, format_bytes, format_ms
from tracekit.whatif.estimate import VERDICTS
from tracekit.whatif.tuning.search import Candidate

# A ratio below this is told as a percentage.
_MANY_TIMES = 1.5
_LABEL_CHARACTERS = 56
_CHANGES_NAMED = 3
_CANDIDATES_SHOWN = 4  # The job as it is stands beside them, and the others are details.
_SAME_SPEED = 0.005  # A smaller change of the step would be told as 0%.


def screen(answer: TuneAnswer) -> Screen:
    best = answer.best
    severity = "error" if answer.is_short else VERDICT_SEVERITIES[best.estimate.fits]
    title = _shortage(best) if answer.is_short else _verdict(answer)
    headline = Headline(title + (" (simulated)" if answer.now.is_simulated else ""), severity, list(_limits(best)))
    fixes = [Instruction(_advice_when_short(answer))] if answer.is_short else filter(None, [answer.fix])
    first = [one for place, one in enumerate(answer.candidates) if place < _CANDIDATES_SHOWN or one is answer.present]
    others = [one for one in answer.candidates if one not in first]
    details = [_table(answer, others, "Other candidates")]
    return Screen([headline, _table(answer, first), Advice(list(fixes))], details).with_notes(answer.notes)


def _table(answer: TuneAnswer, candidates: Sequence[Candidate], title: str = "") -> Table:
    header = ("GPU peak", "host RAM") if answer.best.step is None else ("step", "GPU peak", "host RAM")
    rows = [row for one in candidates for row in _rows(one, strong=one is answer.best and not answer.is_short)]
    return Table(rows, header, title)


def _verdict(answer: TuneAnswer) -> str:
    best, present = answer.best, answer.present
    fits = VERDICTS[best.estimate.fits]
    if best is present:
        return f"The job {fits} as it is, and none of the settings that were tried is faster"
    count = len(best.estimate.changes.keys() - {config_keys.ACCUMULATION})
    title = f"The job {fits} with {label(best) if count <= _CHANGES_NAMED else f'{count} changes'}"
    if answer.now.offload_optimizer and not best.estimate.scenario.offload_optimizer:
        title = f"Offload is not needed: the job {fits} on the GPU"
    if best.step is None or present.step is None:
        return title
    ratio = present.step.ms / best.step.ms
    if ratio >= _MANY_TIMES:
        return f"{title}, and runs {ratio:.1f}x as fast"
    if ratio <= 1 / _MANY_TIMES:
        return f"{title}, and a step takes {1 / ratio:.1f}x as long"
    if abs(1 / ratio - 1) < _SAME_SPEED:
        return f"{title}, and runs as fast as now"
    return f"{title}, and a step takes {abs(1 / ratio - 1):.0%} {'less time' if ratio >= 1 else 'longer'}"


def _shortage(best: Candidate) -> str:
    lacks = {"the GPU": best.gpu_shortage, "the host": best.host_shortage}
    short = " and ".join(f"{what} is {format_bytes(size)} short" for what, size in lacks.items() if size)
    opening = "Nothing fits" if best.estimate.fits is False else "Nothing is sure to fit"
    return f"{opening}: at best {short}" if short else opening


def _limits(best: Candidate) -> Iterator[str]:
    estimate, host = best.estimate, best.estimate.host
    line = f"PyTorch can have {estimate.room} of the GPU"
    if host and host.ram:
        line += f"; the machine has {format_bytes(host.ram)} of RAM"
        line += f" for {host.ranks} ranks" if host.ranks > 1 else ""
    yield line
    likely = f"as predicted, the first is likely to peak at {estimate.range()}"
    yield f"{likely}, and to take {format_ms(best.step.low)} to {format_ms(best.step.high)}" if best.step else likely


def _rows(candidate: Candidate, strong: bool) -> Iterator[Row]:
    """Yields a candidate's row, and below it the rest of a long label."""
    estimate = candidate.estimate
    cells = [f"{estimate.peak / GIB:.1f} GiB", f"{estimate.host.peak / GIB:.1f} GiB" if estimate.host else ""]
    if candidate.step:
        cells.insert(0, format_ms(candidate.step.ms))
    remark = "" if estimate.fits else VERDICTS[estimate.fits]
    if remark and candidate.host_shortage and not candidate.gpu_shortage:
        remark += " in RAM"
    first, *more = textwrap.wrap(label(candidate), _LABEL_CHARACTERS, subsequent_indent="  ", break_on_hyphens=False)
    yield Row(first, cells, remark, strong)
    yield from (Row(line, (), strong=strong) for line in more)


def _advice_when_short(answer: TuneAnswer) -> str:
    if answer.best.gpu_shortage:
        return "use a larger GPU, shard over more of them, or shorten the sequences: `tracekit whatif` predicts each"
    return "give the machine more RAM, or spread the ranks over more machines"
