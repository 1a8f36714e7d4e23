"""Runs the job with the recorder in each of its Python processes, and passes its output and status through."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from tracekit.errors import TracekitError
from tracekit.record import output
from tracekit.record.attempts import joining_attempt
from tracekit.record.environment import with_recorder
from tracekit.record.guard import warn
from tracekit.record.job_log import JobLog
from tracekit.record.options import RecorderOptions
from tracekit.record.outcome import Outcome
from tracekit.record.progress import read_progress
from tracekit.record.signals import receiving_signals


def run_job(command: Sequence[str], options: RecorderOptions) -> Outcome:
    """Returns once the job has ended and its output has been delivered."""
    output.reserve_closed_streams()
    with joining_attempt(Path(options.folder)) as (file, progress):
        log = JobLog(file)
        environment = with_recorder(os.environ, replace(options, progress_file=str(progress)))
        with receiving_signals(command, lambda: _start(command, environment, file)) as job:
            _close_inherited_descriptors()
            pipes = ((job.stdout, output.STANDARD_OUTPUT), (job.stderr, output.STANDARD_ERROR))
            relays = [output.Relay(pipe, destination, log) for pipe, destination in pipes if pipe]
            return_code = job.wait()
        # From here on a signal ends the command itself, which may be waiting for a reader that never reads.
        for relay in relays:
            relay.job_has_ended()
        for relay in relays:
            relay.wait()
        if return_code < 0:
            # A killed process says nothing itself, and the analysis looks for this line.
            log.write_line(f"{command[0]} exits with return code = {return_code}")
        outcome = Outcome(command, return_code, read_progress(progress))
        log.end(outcome.status)
        if log.failure:
            warn(f"could not write all of {Path(file.name).name} ({log.failure.strerror})")
        return outcome


def _start(command: Sequence[str], environment: dict[str, str], log: BinaryIO) -> subprocess.Popen[bytes]:
    errors = subprocess.STDOUT if output.streams_share_a_file() else subprocess.PIPE
    try:
        # The job gets the descriptors that the command was given. Those that Python opens are never inherited.
        return subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=errors, bufsize=0, close_fds=False
        )
    except OSError as error:
        log.close()
        Path(log.name).unlink()
        raise TracekitError(command[0], f"cannot be run ({error.strerror})", "Check the command after --") from error


def _close_inherited_descriptors() -> None:
    """Leaves the job as their only holder, so that the other end of a pipe notices when the job closes it."""
    with suppress(OSError):
        for descriptor in [int(entry.name) for entry in Path("/dev/fd").iterdir()]:
            # The listing includes the descriptor that it was read through, which is closed by now.
            with suppress(OSError):
                if descriptor > output.STANDARD_ERROR and os.get_inheritable(descriptor):
                    os.close(descriptor)
