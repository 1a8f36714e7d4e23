"""job.log keeps its start, its end and the exit status, and a retry gets a log of its own."""

import io
import subprocess

from hypothesis import given
from hypothesis import strategies as st

import tracekit
from tests.builders import findings
from tests.log_texts import message
from tests.record.jobs import HANG_SECONDS, RECORD, record_command
from tracekit.formats import LOG_BEGAN, LOG_ENDED, LOG_GAP
from tracekit.record.output import JobLog

LIMIT = 1000
TRAINS = "echo \"{'loss': 1.0}\""
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}


@given(st.integers(0, 2000), st.integers(1, 3 * LIMIT))
def test_a_log_stays_within_its_limit_and_keeps_whole_lines_at_both_ends(count, chunk_size):
    printed = [f"line {number}." for number in range(count)]
    output, file = "".join(f"{line}\n" for line in printed).encode(), io.BytesIO()
    log = JobLog(file, LIMIT)
    for start in range(0, len(output), chunk_size):
        log.write(output[start : start + chunk_size])
        assert len(file.getvalue()) <= LIMIT
    log.end(3)
    first, *lines, last = file.getvalue().decode().splitlines()
    assert (first, last) == (LOG_BEGAN, f"{LOG_ENDED} 3.")
    if lines != printed:
        gap = lines.index(f"{LOG_GAP}.")
        head, tail = lines[:gap], lines[gap + 1 :]
        assert (head, tail) == (printed[: len(head)], printed[-len(tail) :])
        assert min(len(head), len(tail)) > 10


def test_a_full_disk_costs_the_middle_of_the_log_and_is_reported(tmp_path):
    job = ["sh", "-c", f"seq 100000; echo '{message()}'; exit 1"]
    # Under this limit Python would cache truncated bytecode, which every later run would fail to import.
    shell = ["sh", "-c", 'ulimit -f 8; export PYTHONDONTWRITEBYTECODE=1; exec "$@"', "sh", *RECORD, *job]
    done = subprocess.run(shell, cwd=tmp_path, capture_output=True, text=True, timeout=HANG_SECONDS)
    assert (done.returncode, len(done.stdout.splitlines())) == (1, 100_001)
    assert "could not write all of job.log" in done.stderr
    assert "out-of-memory" in findings(tracekit.analyze(tmp_path / "run"))


def test_a_retry_moves_the_earlier_attempt_aside_and_loses_none_of_it(tmp_path):
    record_command(tmp_path, "sh", "-c", "echo first > run/rank0.tracekit.json; exit 137")
    record_command(tmp_path, "sh", "-c", "exit 3")
    assert "attempt2" in record_command(tmp_path, "sh", "-c", TRAINS).stderr
    run = tmp_path / "run"
    assert (run / "attempt1/rank0.tracekit.json").read_text() == "first\n"
    assert list(findings(tracekit.analyze(run))) == ["no-failure"]
    assert list(findings(tracekit.analyze(run / "attempt1/job.log"))) == ["host-oom-kill"]
    assert list(findings(tracekit.analyze(run / "attempt2"))) == ["job-error"]


def test_a_command_that_is_running_shares_the_folder_and_one_that_was_killed_does_not(tmp_path):
    run = tmp_path / "run"
    with subprocess.Popen([*RECORD, "sh", "-c", "echo ready; read line"], cwd=tmp_path, **PIPES) as first:
        first.stdout.readline()
        record_command(tmp_path, "true")
        assert sorted(path.name for path in run.glob("[!.]*")) == ["job.log", "job1.log"]
        first.kill()
    record_command(tmp_path, "true")
    assert sorted(path.name for path in run.iterdir()) == ["attempt1", "job.log"]


def test_machines_that_retry_at_once_make_one_new_attempt(tmp_path):
    record_command(tmp_path, "false")
    jobs = [subprocess.Popen([*RECORD, "sh", "-c", "echo ready; read line"], cwd=tmp_path, **PIPES) for _ in range(3)]
    for job in jobs:
        job.stdout.readline()
    for job in jobs:
        job.communicate(b"\n", timeout=HANG_SECONDS)
    names = sorted(str(path.relative_to(tmp_path / "run")) for path in (tmp_path / "run").rglob("*.log"))
    assert names == ["attempt1/job.log", "job.log", "job1.log", "job2.log"]


def test_the_users_own_log_is_left_where_it_is(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/job.log").write_text("mine\n")
    record_command(tmp_path, "true")
    assert (tmp_path / "run/job.log").read_text() == "mine\n"
