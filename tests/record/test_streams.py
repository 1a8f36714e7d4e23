"""The job's descriptors, output and status are what they would be without `record`."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.record.jobs import HANG_SECONDS, RECORD, record_command
from tracekit.record import output

FULL_DEVICE = pytest.mark.skipif(not Path("/dev/full").exists(), reason="This system has no /dev/full.")


def test_an_inherited_descriptor_reaches_the_job(tmp_path):
    reading, writing = os.pipe()
    os.write(writing, b"text")
    os.close(writing)
    done = record_command(tmp_path, "cat", f"/dev/fd/{reading}", pass_fds=[reading])
    os.close(reading)
    assert (done.returncode, done.stdout) == (0, "text")


def test_a_descriptor_that_the_job_closes_is_closed_while_it_runs(tmp_path):
    reading, writing = os.pipe()
    script = f"import os, signal; signal.alarm({HANG_SECONDS}); os.close({writing}); print(input())"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*RECORD, sys.executable, "-c", script], cwd=tmp_path, pass_fds=[writing], **pipes) as job:
        os.close(writing)
        assert os.read(reading, 1) == b""
        assert job.communicate(b"still running\n", timeout=HANG_SECONDS)[0] == b"still running\n"
    os.close(reading)


@pytest.mark.parametrize(
    "redirection",
    [
        pytest.param("2>/dev/full", marks=FULL_DEVICE),
        pytest.param(">/dev/full 2>&1", marks=FULL_DEVICE),
        "2>&-",
        "<&- >&- 2>&-",
    ],
)
def test_a_full_or_closed_stream_changes_neither_the_status_nor_the_log(tmp_path, redirection):
    job = ["sh", "-c", "echo out; echo error >&2; exit 5"]
    shell = ["sh", "-c", f'"$@" {redirection}', "sh", *RECORD, *job]
    done = subprocess.run(shell, cwd=tmp_path, capture_output=True, timeout=HANG_SECONDS)
    assert done.returncode == 5
    assert sorted((tmp_path / "run/job.log").read_text().splitlines()[1:-1]) == ["error", "out"]


def test_a_reader_that_comes_after_the_job_has_ended_gets_everything(tmp_path):
    # This is more than one pipe holds and less than two do, so the job ends with its output undelivered.
    size = 120_000
    script = f"import os, pathlib; os.write(1, bytes({size})); pathlib.Path('ended').touch()"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*RECORD, sys.executable, "-c", script], cwd=tmp_path, **pipes) as job:
        deadline = time.monotonic() + HANG_SECONDS
        while not (tmp_path / "ended").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        with pytest.raises(subprocess.TimeoutExpired):
            job.wait(timeout=2 * output._LINGER_SECONDS)
        assert len(job.communicate(timeout=HANG_SECONDS)[0]) == size


def test_a_reader_that_leaves_ends_the_job_as_a_pipe_does(tmp_path):
    with subprocess.Popen([*RECORD, "yes"], cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        job.stdout.readline()
        job.stdout.close()
        assert job.wait(timeout=HANG_SECONDS) == 128 + 13  # SIGPIPE is 13.


def test_output_and_errors_that_go_to_one_place_keep_their_order(tmp_path):
    job = ["sh", "-c", "for n in $(seq 200); do echo $n; echo $n >&2; done"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run([*RECORD, *job], cwd=tmp_path, timeout=HANG_SECONDS, **pipes)
    numbers = [int(line) for line in done.stdout.splitlines()[:-1]]
    assert numbers == sorted([*range(1, 201), *range(1, 201)])


def test_a_process_that_outlives_the_job_is_not_waited_for_and_can_still_print(tmp_path):
    job = ["sh", "-c", "exec 3<&0; (read -r line <&3; echo $line) &"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*RECORD, *job], cwd=tmp_path, **pipes) as command:
        assert command.wait(timeout=HANG_SECONDS) == 0
        assert command.communicate(b"late\n", timeout=HANG_SECONDS)[0] == b"late\n"
