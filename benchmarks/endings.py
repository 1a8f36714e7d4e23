"""Whether a recorded job that fails still ends, wherever it fails and whatever it has used. Needs a GPU."""

from __future__ import annotations

import itertools
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

# The trace begins at some step from 3 to 10, so the job looks for it.
FAILURES = ("before", "in", "just-after", "after")
USES = ("nothing", "graph-before", "graph-after", "threads", "own-profiler")
_JOB = str(Path(__file__).with_name("ending_job.py"))
_HANG_SECONDS = 90


def _seconds_to_end(failure: str, use: str, recorded: bool) -> float | None:
    """Returns the time from the error to the end of the command, or None if it hung or ended in another way."""
    with tempfile.TemporaryDirectory() as folder:
        recorder = [sys.executable, "-m", "tracekit", "record", "-o", folder, "--"] if recorded else []
        command = [*recorder, sys.executable, _JOB, failure, use]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=_HANG_SECONDS)
        except subprocess.TimeoutExpired:
            return None
        ended = time.time()
    if done.returncode != 1 or "OutOfMemoryError" not in done.stderr or "tracekit: warning" in done.stderr:
        click.echo(done.stderr[-1000:], err=True)
        return None
    return ended - float(done.stdout.split()[-1])


@click.command()
@click.option("--jobs", default=8, show_default=True, type=click.IntRange(1), help="Jobs that share the GPU.")
def main(jobs: int) -> None:
    """Prints how long each job took to end after its error, and exits with 1 if one did not end properly."""
    cases = [(failure, use, True) for failure, use in itertools.product(FAILURES, USES)]
    cases += [("after", use, False) for use in USES]
    with ThreadPoolExecutor(jobs) as pool:
        seconds = list(pool.map(lambda case: _seconds_to_end(*case), cases))
    for (failure, use, recorded), taken in zip(cases, seconds, strict=True):
        when = f"{failure} the trace" if recorded else "unrecorded"
        click.echo(f"{when}, {use}: {'DID NOT END PROPERLY' if taken is None else f'{taken:.1f} s'}")
    sys.exit(None in seconds)


if __name__ == "__main__":
    main()
