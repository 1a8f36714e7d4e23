"""Runs the job with the recorder in each of its Python processes, and passes its signals and exit status through.

The job stays in the command's process group, so that the terminal, Ctrl-Z and a scheduler treat it as they always do.
A signal to the group then reaches the job by itself, and only one to the command alone must be passed on. A process
cannot tell the two apart, so a small shell waits in the group as a witness, and reports each signal that it gets too.
"""

from __future__ import annotations

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import IO, BinaryIO

from tracekit.errors import TracekitError
from tracekit.record import output
from tracekit.record.attach import with_recorder
from tracekit.record.folder import joining_attempt
from tracekit.record.guard import warn
from tracekit.record.options import RecorderOptions
from tracekit.record.outcome import Outcome
from tracekit.record.progress import read_progress

_SIGNAL_NAMES = ("HUP", "INT", "QUIT", "ABRT", "USR1", "USR2", "ALRM", "TERM", "URG", "XCPU")
# The witness's report counts if it comes within this long of the command's own signal.
_WITNESS_SECONDS = 0.5
# The witness reads the job's process id, and then waits for the end of its input. That comes only if the command is
# killed outright, and the job then follows it. A signal interrupts `read`, which is why that is in a loop.
_WITNESS_SCRIPT = """
for name in "$@"; do trap "interrupted=yes; echo $name" "$name"; done
trap '' PIPE
echo ready
while :; do
    interrupted=
    if read -r line; then job=$line; elif [ -z "$interrupted" ]; then break; fi
done
[ -z "$job" ] || kill -s KILL "$job"
"""


def run_job(command: Sequence[str], options: RecorderOptions) -> Outcome:
    """Runs the job, and returns once it has ended and its output has been delivered."""
    output.reserve_closed_streams()
    with joining_attempt(Path(options.folder)) as (file, progress):
        log = output.JobLog(file)
        environment = with_recorder(os.environ, replace(options, progress_file=str(progress)))
        with _forwarding_signals(command, lambda: _start(command, environment, file)) as job:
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
    """Closes the command's copies of what the job inherited, so that a pipe ends as soon as the job closes it."""
    with suppress(OSError):
        for descriptor in [int(entry.name) for entry in Path("/dev/fd").iterdir()]:
            # The listing includes the descriptor that it was read through, which is closed by now.
            with suppress(OSError):
                if descriptor > output.STANDARD_ERROR and os.get_inheritable(descriptor):
                    os.close(descriptor)


@contextmanager
def _forwarding_signals(
    command: Sequence[str], start: Callable[[], subprocess.Popen[bytes]]
) -> Iterator[subprocess.Popen[bytes]]:
    """Starts the job, and passes signals on to it until the block ends."""
    if os.name != "posix":
        # Windows sends Ctrl-C to every process of the console, and has no other signals to pass on.
        with _handling([signal.SIGINT], lambda _: None):
            yield start()
        return
    numbers = [getattr(signal, f"SIG{name}") for name in _SIGNAL_NAMES]
    ignored = [number for number in numbers if signal.getsignal(number) == signal.SIG_IGN]
    received: SimpleQueue[tuple[int, float]] = SimpleQueue()
    with _handling(numbers, lambda number: received.put((number, time.monotonic()))), _witness(command) as witness:
        # The job inherits what the command was told to ignore, as under nohup.
        with _handling(ignored, None):
            job = start()
        if witness:
            witness.attach_to(job)
        threading.Thread(target=_pass_on, args=(received, job, witness), daemon=True).start()
        yield job


@contextmanager
def _handling(numbers: list[int], handler: Callable[[int], None] | None) -> Iterator[None]:
    """Handles the signals inside the block, or ignores them if there is no handler."""
    action = (lambda number, _: handler(number)) if handler else signal.SIG_IGN
    earlier = {number: signal.signal(number, action) for number in numbers}
    try:
        yield
    finally:
        for number, earlier_action in earlier.items():
            # Python gives None for a handler that C code installed, and cannot put it back.
            signal.signal(number, earlier_action or signal.SIG_DFL)


@contextmanager
def _witness(command: Sequence[str]) -> Iterator[_Witness | None]:
    """Runs a witness inside the block. It yields None on a system without a shell, where every signal is passed on."""
    witness = None
    with suppress(OSError):
        witness = _Witness(command)
    try:
        yield witness
    finally:
        if witness:
            witness.close()


def _pass_on(received: SimpleQueue[tuple[int, float]], job: subprocess.Popen[bytes], witness: _Witness | None) -> None:
    while True:
        number, received_at = received.get()
        # The job may have ended meanwhile, or become another user's.
        with suppress(OSError):
            shares_group = os.getpgid(job.pid) == os.getpgrp()
            if not (witness and shares_group and witness.also_received(number, received_at)):
                job.send_signal(number)


class _Witness:
    """A shell in the job's process group. A signal that reaches it too went to the group, so the job has had it."""

    def __init__(self, command: Sequence[str]) -> None:
        self._reported_at: dict[int, float] = {}
        self._reports = threading.Condition()
        # The shell is named after the job, so that `pkill -f train.py`, which finds the command too, also finds it.
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _WITNESS_SCRIPT, " ".join(command), *_SIGNAL_NAMES],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={},
            bufsize=0,
        )
        assert self._process.stdin and self._process.stdout
        self._input = self._process.stdin
        self._process.stdout.readline()
        threading.Thread(target=self._read_reports, args=(self._process.stdout,), daemon=True).start()

    def _read_reports(self, lines: IO[bytes]) -> None:
        with lines:
            for line in lines:
                number = getattr(signal, f"SIG{line.decode().strip()}", 0)
                with self._reports:
                    self._reported_at[number] = time.monotonic()
                    self._reports.notify_all()

    def attach_to(self, job: subprocess.Popen[bytes]) -> None:
        """Has the job killed if the command is, so that it does not keep its GPU unseen."""
        # What the witness saw before now did not reach the job.
        self._reported_at.clear()
        with suppress(OSError):
            self._input.write(f"{job.pid}\n".encode())

    def also_received(self, number: int, received_at: float) -> bool:
        """Tells whether the witness got this signal at about the time that the command did. It may wait to see."""

        def reported() -> bool:
            return self._reported_at.get(number, float("-inf")) > received_at - _WITNESS_SECONDS

        with self._reports:
            found = self._reports.wait_for(reported, received_at + _WITNESS_SECONDS - time.monotonic())
            self._reported_at.pop(number, None)  # A report counts for one signal only.
            return found

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._input.close()
