"""The report on a search for settings."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from tracekit.fixes.instructions import Instruction
from tracekit.report.blocks import Advice, Block, Headline, Notes, Row, Screen, Table
from tracekit.report.screens.whatif import VERDICT_SEVERITIES
from tracekit.runs.tuning import TuneAnswer, label
from tracekit.units import GIB, format_bytes, format_ms
from tracekit.whatif.estimate import VERDICTS
from tracekit.whatif.tuning.search import Candidate

# A ratio below this is told as a percentage.
_MANY_TIMES = 1.5
_LABEL_CHARACTERS = 56


def screen(answer: TuneAnswer) -> Screen:
    *shown, notes = blocks(answer)
    assert isinstance(notes, Notes)
    cut = next((index + 1 for index, block in enumerate(shown) if isinstance(block, Advice)), len(shown))
    return Screen(shown[:cut], shown[cut:], notes.lines)


def blocks(answer: TuneAnswer) -> Iterator[Block]:
    best = answer.best
    severity = "error" if answer.is_short else VERDICT_SEVERITIES[best.estimate.fits]
    title = _shortage(best) if answer.is_short else _verdict(answer)
    yield Headline(title + (" (simulated)" if answer.now.is_simulated else ""), severity, list(_limits(best)))
    header = ("GPU peak", "host RAM") if best.step is None else ("step", "GPU peak", "host RAM")
    rows = [row for one in answer.candidates for row in _rows(one, strong=one is best and not answer.is_short)]
    yield Table(rows, header)
    if answer.is_short:
        yield Advice([Instruction(_advice_when_short(answer))])
    elif answer.fix:
        yield Advice([answer.fix])
    yield Notes([str(note) for note in answer.notes])


def _verdict(answer: TuneAnswer) -> str:
    best, present = answer.best, answer.present
    fits = VERDICTS[best.estimate.fits]
    if best is present:
        return f"The job {fits} as it is, and nothing faster was found"
    title = f"With {label(best)}, the job {fits}"
    if answer.now.offload_optimizer and not best.estimate.scenario.offload_optimizer:
        title = f"Offload is not needed: the job {fits} on the GPU"
    if best.step is None or present.step is None:
        return title
    ratio = present.step.ms / best.step.ms
    if ratio >= _MANY_TIMES:
        return f"{title}, and runs {ratio:.1f}x as fast"
    if ratio <= 1 / _MANY_TIMES:
        return f"{title}, and a step takes {1 / ratio:.1f}x as long"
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
    likely = f"estimated; the first is likely to peak at {estimate.range()}"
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
