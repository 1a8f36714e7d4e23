"""Runs the job with the recorder in each of its Python processes, and passes its output and status through."""

from __future__ import annotations

import itertools
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, BinaryIO

from tracekit.errors import TracekitError
from tracekit.record.folder import prepare_folder
from tracekit.record.options import VARIABLE, Options

_STARTUP = Path(__file__).parent / "startup"
# Ctrl-C reaches the whole foreground group by itself.
_PASSED_ON = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
# A daemon that the job leaves behind keeps its pipes open.
_DRAIN_SECONDS = 5


def run_job(command: Sequence[str], options: Options) -> int:
    """The job's exit status, as a shell would give it."""
    folder = Path(options.folder)
    prepare_folder(folder)
    paths = [str(_STARTUP), *filter(None, [os.environ.get("PYTHONPATH")])]
    # Its output is a pipe now, which Python would buffer.
    environment = {
        "PYTHONUNBUFFERED": "1",
        **os.environ,
        "PYTHONPATH": os.pathsep.join(paths),
        VARIABLE: options.encoded(),
    }
    with _new_log(folder) as log:
        try:
            job = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0)
        except OSError as error:
            Path(log.name).unlink()
            raise TracekitError(
                command[0], f"cannot be run ({error.strerror})", "Check the command after --"
            ) from error
        signal.signal(signal.SIGINT, lambda *_: None if _has_terminal() else job.send_signal(signal.SIGINT))
        for name in filter(lambda name: hasattr(signal, name), _PASSED_ON):
            signal.signal(getattr(signal, name), lambda number, _: job.send_signal(number))
        streams = ((job.stdout, sys.stdout), (job.stderr, sys.stderr))
        copiers = [threading.Thread(target=_copy, args=(pipe, own.fileno(), log), daemon=True) for pipe, own in streams]
        for copier in copiers:
            copier.start()
        status = job.wait()
        for copier in copiers:
            copier.join(_DRAIN_SECONDS)
        if status < 0:  # a killed process says nothing itself
            with suppress(OSError):
                log.write(f"\n{command[0]} exits with return code = {status}\n".encode())
    return status if status >= 0 else 128 - status


def _has_terminal() -> bool:
    try:
        with Path("/dev/tty").open() as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except (OSError, AttributeError):
        return os.name == "nt"


def _new_log(folder: Path) -> BinaryIO:
    """Each machine of a job runs its own `tracekit record`, and they may share the folder."""
    for number in itertools.count():
        try:
            return (folder / f"job{number or ''}.log").open("xb", buffering=0)
        except FileExistsError:
            continue
        except OSError as error:
            raise TracekitError(folder, f"cannot be written ({error.strerror})", "Choose another folder") from error
    raise AssertionError


def _copy(pipe: IO[bytes], output: int, log: BinaryIO) -> None:
    """A full disk or a closed pipe costs that copy of the output, and never blocks the job."""
    while chunk := pipe.read(1 << 16):
        with suppress(OSError, ValueError):
            log.write(chunk)
        with suppress(OSError):
            while chunk:
                chunk = chunk[os.write(output, chunk) :]
