"""A gate passes only on all of the input, however that is kept, and trips where any of it proves a failure."""

import json
import os

import pytest

import tracekit
from tests.builders import FIXTURES, FORWARD, GIB, MIB, findings, first_device, notes
from tests.changes.test_diff import trained
from tests.log_texts import MAIN, TO_THE_LOGITS, bar, message, traceback
from tests.timed import Timed, sides, timed
from tracekit.formats import LOG_BEGAN, LOG_ENDED, LOG_GAP, SIDECAR_FORMAT

PASSED, TRIPPED, NOT_JUDGED = 0, 1, 2
FAILURE = traceback(TO_THE_LOGITS, message())
LOSS = "{'loss': 1.0, 'epoch': 0.1}\n"


@pytest.fixture
def status(cli):
    def run(command, *words):
        *paths, gate = words
        return cli(command, *paths, "--jobs", "1", "--fail-on", gate).exit_code

    return run


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def timers(*stretches):
    """Returns DeepSpeed's timers for stretches of so many steps, of so many milliseconds."""
    return "".join(
        f"[Rank 0] time (ms) | fwd: {ms / 2} | bwd: {ms / 2} | step: 0.0\n" * steps for steps, ms in stretches
    )


def recorded(text, exit_status):
    return f"{LOG_BEGAN}\n{text}{LOG_ENDED} {exit_status}.\n"


@pytest.mark.slow
@pytest.mark.parametrize("stretches", [((6000, 100), (2000, 900)), ((2000, 900), (6000, 100))], ids=["late", "early"])
def test_every_step_of_a_log_counts(tmp_path, status, stretches):
    log = write(tmp_path / "job.log", timers(*stretches))
    assert first_device(tracekit.analyze(log))["time"]["step_ms"] == pytest.approx(300, rel=0.01)
    assert [status("analyze", log, f"step-time={ms}ms") for ms in (250, 350)] == [TRIPPED, PASSED]


@pytest.mark.slow
def test_a_log_counts_beside_a_trace_and_beside_a_longer_log(tmp_path, status):
    a, b = sides(tmp_path, timed(), timed())
    write(a / "job.log", timers((40, 100)))
    write(b / "job.log", timers((40, 100)))
    assert (status("analyze", b, "step-time=200ms"), status("diff", a, b, "step-time=10%")) == (PASSED, PASSED)
    write(b / "later.log", timers((20, 900)))
    assert status("analyze", b, "step-time=200ms") == TRIPPED
    assert [status("diff", a, b, gate) for gate in ("step-time=10%", "regression")] == [TRIPPED, TRIPPED]


def test_a_logs_reading_counts_beside_a_snapshot(tmp_path, status):
    trained().save(tmp_path)
    write(tmp_path / "job.log", "after step\nMA 0.1 GB  Max_MA 9.0 GB  CA 9.5 GB\n")
    assert [status("analyze", tmp_path, gate) for gate in ("peak=1GiB", "peak=10GiB")] == [TRIPPED, PASSED]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "wanted"),
    [
        ("logs/job.log", TRIPPED),
        ("slurm_logs/1234", TRIPPED),
        ("logs/none_x/attempt_1/0/stderr.log", TRIPPED),
        ("logs/none_x/attempt_0/0/stderr.log", PASSED),
        ("wandb/run-1/files/output.log", NOT_JUDGED),
        ("logs/node1/train.jsonl", TRIPPED),
        ("rank0/logs/job.log", TRIPPED),
        ("pbs/train.e12345", NOT_JUDGED),
        ("node1/train.txt", NOT_JUDGED),
        ("attempt1/job.log", PASSED),
    ],
)
def test_a_failure_in_a_subfolder(tmp_path, status, place, wanted):
    trained().save(tmp_path)
    write(tmp_path / "logs/none_x/attempt_1/0/stdout.log", LOSS)
    write(tmp_path / "wandb/debug.log", "[INFO] synced\n")
    assert status("analyze", tmp_path, "out-of-memory") == PASSED
    write(tmp_path / place, FAILURE)
    assert status("analyze", tmp_path, "out-of-memory") == wanted


def test_captures_that_are_not_read_keep_a_gate_from_passing(tmp_path, status):
    timed().save(tmp_path, "first.json")
    timed().save(tmp_path / "node1")
    assert status("analyze", tmp_path, "step-time=200ms") == NOT_JUDGED
    slow = Timed(rank=0).step(compute=900).save(tmp_path / "twice", "slow.json")
    Timed(rank=0).steps().save(slow.parent, "fast.json")
    assert status("analyze", slow.parent, "step-time=200ms") == NOT_JUDGED


@pytest.mark.parametrize(
    "records",
    [
        [{"level": "INFO"}, {"level": "ERROR", "message": "failed", "exc_info": FAILURE}],
        [{"log": f"{line}\n", "stream": "stderr", "time": "2026-01-01T10:00:00Z"} for line in FAILURE.splitlines()],
        [{"timestamp": 1, "message": line} for line in FAILURE.splitlines()],
        [{"error": {"stack_trace": FAILURE.splitlines(keepends=True)}}],
    ],
    ids=["a logger's", "Docker's", "a log service's", "one nested record"],
)
def test_json_lines_give_the_verdict_of_their_text(tmp_path, status, records):
    log = write(tmp_path / "job.jsonl", "".join(json.dumps(record) + "\n" for record in records))
    plain = first_device(tracekit.analyze(write(tmp_path / "job.log", FAILURE)))["oom"]
    assert plain["culprit"] == "logits"
    assert first_device(tracekit.analyze(log))["oom"] == plain
    assert status("analyze", log, "out-of-memory") == TRIPPED


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("<!DOCTYPE html>\n<html><script>log('[INFO] loss: 1')</script>Sign in</html>\n", NOT_JUDGED),
        ("[INFO] starting\n", NOT_JUDGED),
        (bar(1, 40), NOT_JUDGED),
        (bar(990, 1000), PASSED),
        (bar(1, 40) + "\n{'train_runtime': 1.0}\n", PASSED),
        (recorded(bar(1, 40) + "\n", 0), PASSED),
        (recorded("", 0), PASSED),
        ("Train Epoch: 1 Loss: 2.3\n", PASSED),
        ("[INFO] train_loss=2.3\n", PASSED),
        (bar(1, 40) + "\n" + LOSS, NOT_JUDGED),
        (bar(1, 40) + "\nStopped early. Saved the model.\n", PASSED),
        (traceback([MAIN], "OSError: [Errno 28] No space left on device") + bar(990, 1000), NOT_JUDGED),
        (recorded(traceback([MAIN], "OSError: no network") + bar(990, 1000) + "\n", 0), PASSED),
        (f"{LOG_BEGAN}\n{LOSS}", NOT_JUDGED),
        (recorded(LOSS, 137), NOT_JUDGED),
        (recorded(LOSS, 3), NOT_JUDGED),
        (LOSS + traceback([MAIN], "KeyError: 'labels'"), NOT_JUDGED),
    ],
)
def test_a_log_passes_only_if_it_shows_a_job_that_ended_well(tmp_path, status, text, wanted):
    assert status("analyze", write(tmp_path / "job.log", text), "out-of-memory") == wanted


@pytest.mark.parametrize(
    "ending",
    [
        "terminate called after throwing an instance of 'c10::Error'",
        "run.sh: line 3: 41 Illegal instruction     (core dumped) python train.py",
        "Fatal Python error: Aborted",
        "Terminated",
        "srun: error: node1: task 0: Exited with exit code 1",
        "mpirun noticed that process rank 0 with PID 7 on node a exited on signal 6 (Aborted).",
        "##[error]Process completed with exit code 1.",
        "train-1 exited with code 139",
    ],
)
def test_a_job_that_died_without_a_traceback_has_failed(tmp_path, status, ending):
    assert status("analyze", write(tmp_path / "job.log", f"{LOSS * 9}{ending}\n"), "job-error") == TRIPPED


@pytest.mark.parametrize(("first", "gate"), [(FAILURE, "out-of-memory"), (timers((9, 900)), "step-time=200ms")])
def test_the_last_run_of_a_log_passes_only_if_it_is_named(tmp_path, status, first, gate):
    opening = "[INFO] DeepSpeed info: version=0.18.4\n"
    log = write(tmp_path / "job.log", opening + first + opening + timers((9, 100)))
    assert [status("analyze", path, gate) for path in (log, log / "run1", log / "run2")] == [
        NOT_JUDGED,
        TRIPPED,
        PASSED,
    ]


def test_an_older_runs_failure_in_a_subfolder_is_not_held_against_this_one(tmp_path, status):
    trained().save(tmp_path)
    os.utime(write(tmp_path / "wandb/run-1/files/output.log", FAILURE), (0, 0))
    assert status("analyze", tmp_path, "out-of-memory") == PASSED


@pytest.mark.parametrize(("exit_status", "code"), [(137, "host-oom-kill"), (3, "job-error")])
def test_a_recorded_exit_status_is_a_failure_beside_a_healthy_capture(tmp_path, status, exit_status, code):
    trained().save(tmp_path)
    write(tmp_path / "job.log", recorded(LOSS, exit_status))
    assert [status("analyze", tmp_path, gate) for gate in (code, "peak=1GiB")] == [TRIPPED, NOT_JUDGED]


def test_a_log_without_its_middle_shows_how_it_ended_but_not_every_step(tmp_path, status):
    log = write(tmp_path / "job.log", recorded(f"{timers((5, 100))}{LOG_GAP}.\n{timers((5, 100))}", 0))
    gates = ("out-of-memory", "step-time=200ms", "step-time=50ms")
    assert [status("analyze", log, gate) for gate in gates] == [PASSED, NOT_JUDGED, TRIPPED]


def test_a_log_without_its_middle_cannot_rule_out_a_regression(tmp_path, status):
    whole = write(tmp_path / "whole.log", recorded(timers((10, 100)), 0))
    cut = write(tmp_path / "cut.log", recorded(f"{timers((5, 100))}{LOG_GAP}.\n{timers((5, 100))}", 0))
    slow = write(tmp_path / "slow.log", recorded(f"{timers((5, 200))}{LOG_GAP}.\n{timers((5, 200))}", 0))
    pairs = ((whole, cut), (cut, whole), (whole, slow))
    assert [status("diff", a, b, "regression") for a, b in pairs] == [NOT_JUDGED, NOT_JUDGED, TRIPPED]


def test_a_rise_that_the_noise_leaves_open_is_not_judged(tmp_path, status):
    a = write(tmp_path / "a.log", timers((1, 100), (1, 80), (1, 120)))
    b = write(tmp_path / "b.log", timers((1, 110), (1, 90), (1, 130)))
    gates = ("step-time=5%", "regression", "step-time=15%")
    assert [status("diff", a, b, gate) for gate in gates] == [NOT_JUDGED, NOT_JUDGED, PASSED]


@pytest.mark.slow
def test_a_leak_that_ended_in_an_error_trips_the_gate_on_growth_and_is_told_once(status):
    assert status("analyze", FIXTURES / "oom-leak", "memory-growth") == TRIPPED
    assert "memory-growth" not in findings(tracekit.analyze(FIXTURES / "oom-leak"))


@pytest.mark.parametrize(
    ("line", "rate"),
    [
        ("after step {step}\n{reading}", "1.0 MiB with each step"),
        ("global_step={step}, loss=1\nend\n{reading}", "1.0 MiB with each step"),
        ("{bar}\nend\n{reading}", "1.0 MiB with each step"),
        ("end\n{reading}", "102 MiB with each reading"),
    ],
)
def test_a_leaks_rate_allows_for_the_steps_between_readings(tmp_path, line, rate):
    lines = [
        line.format(step=100 * n, bar=bar(100 * n, 100 * n), reading=f"MA {n / 10} GB  Max_MA 9 GB  CA 9 GB\n")
        for n in range(1, 9)
    ]
    assert rate in findings(tracekit.analyze(write(tmp_path / "job.log", "".join(lines))))["memory-growth"]["title"]


def test_each_of_the_trainers_reports_is_of_another_run(tmp_path):
    def report(peak):
        return (
            f"***** train metrics *****\n  train_mem_gpu_alloc_delta = 0MB\n  train_mem_gpu_peaked_delta = {peak}MB\n"
        )

    config = '[INFO] [config.py:9:print] json = {\n"train_batch_size": 8,\n"zero_optimization": {"stage": 2}\n}\n'
    analysis = tracekit.analyze(log := write(tmp_path / "job.log", config + report(9000) + report(4000)))
    assert "holds 2 runs" in notes(analysis)
    assert (first_device(analysis)["peak"]["bytes"], first_device(analysis)["buckets"]) == (4000 * MIB, None)
    assert first_device(tracekit.analyze(log / "run1"))["peak"]["bytes"] == 9000 * MIB


def test_the_report_of_each_machine_is_of_the_same_run(tmp_path):
    text = timers((3, 100)) + "".join(f"{{'train_runtime': {time}, 'train_loss': 1.5}}\n" for time in (9.1, 9.2))
    assert "runs" not in notes(tracekit.analyze(write(tmp_path / "job.log", text)))


def wrapped_recording(folder, start, end, **counters):
    """Writes the two snapshots of a history that wrapped."""
    del end.entries[:2]
    start.save(folder, "rank0.start.snapshot.pickle")
    end.save(folder, "rank0.snapshot.pickle")
    sidecar = {"format": SIDECAR_FORMAT, "version": 1, "rank": 0, "device": "cuda:0", "gpu": counters}
    write(folder / "rank0.tracekit.json", json.dumps(sidecar))
    return tracekit.analyze(folder)


def test_a_wrapped_recording_has_the_peak_of_its_start_and_the_growth_of_its_end(tmp_path):
    end = trained()
    for _ in range(6):
        end.alloc(2 * MIB, [{"filename": "/job/model.py", "name": "forward", "line": 99}, *FORWARD[1:]])
        end.train_step()
    analysis = wrapped_recording(tmp_path, trained(activations=(500,)), end)
    assert first_device(analysis)["peak"]["bytes"] == 520 * MIB
    assert "2.0 MiB" in findings(analysis)["memory-growth"]["title"]


def test_a_wrapped_recording_fails_where_its_end_does(tmp_path):
    analysis = wrapped_recording(tmp_path, trained(activations=(500,)), trained(fails=True))
    assert first_device(analysis)["oom"]["live_bytes"] == 110 * MIB


@pytest.mark.slow
def test_a_peak_in_the_steps_that_the_history_dropped_trips_the_gate(tmp_path, status):
    analysis = wrapped_recording(tmp_path, trained(), trained(), peak_requested_bytes=2 * GIB)
    assert "2.00 GiB" in notes(analysis)
    assert [status("analyze", tmp_path, gate) for gate in ("peak=1GiB", "peak=3GiB")] == [TRIPPED, PASSED]
