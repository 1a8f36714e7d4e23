"""Exit status 1 when a gate trips, 0 only when the input shows that it does not, and 2 otherwise."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import tracekit
from tests.builders import Trace, oom_log
from tests.changes.test_diff import trained
from tests.timed import Timed, sides, timed, timer_log
from tracekit.findings import catalogue, needs
from tracekit.findings.finding import Check, needs_of

KILLED = "[ERROR] ['python', 'train.py'] exits with return code = -9"


def loading(trace):
    trace.load(20)


@pytest.fixture
def gate(cli):
    def run(command, *words):
        *paths, gates = words
        return cli(command, *paths, "--jobs", "1", *(f"--fail-on={one}" for one in gates.split()))

    return run


def ranks(folder, *kept):
    """A snapshot for each rank, with a peak of 120 MiB and so many more."""
    folder.mkdir()
    for rank, size in enumerate(kept):
        trained(kept=size).save(folder, f"rank{rank}.pickle")
    return folder


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    dump = trained()
    dump.entries.clear()
    no_totals = Trace()
    no_totals.alloc(1000)
    del no_totals.events[0]["args"]["Total Allocated"], no_totals.events[0]["args"]["Total Reserved"]
    oom_log(folder)
    return {
        "snapshot": trained().save(folder, "snapshot.pickle"),  # Its peak is 120 MiB.
        "failed": trained(fails=True).save(folder, "failed.pickle"),
        "dump": dump.save(folder, "dump.pickle"),  # It holds 10 MiB.
        "no totals": no_totals.save(folder, "no-totals.json"),
        "trace": timed().save(folder, "trace.json"),  # Its steps take 100 ms.
        "offload": timed(cpu_adam=50).save(folder, "offload.json"),
        "slow loader": timed(loading).save(folder, "loader.json"),
        "log": timer_log(folder / "timers.log"),  # Its steps take 350 ms, and its peak is 10 GiB.
        "killed": timer_log(folder / "killed.log", more=KILLED),
        "oom log": folder / "job.log",  # It had allocated 10 GiB.
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text", "status"),
    [
        ("snapshot", "peak=119MiB", 1),
        ("snapshot", "peak=120MiB", 0),
        ("snapshot", "reserved=119MiB", 1),
        ("snapshot", "reserved=1GB", 0),
        ("snapshot", "step-time=1s", 2),
        ("snapshot", "host-peak=1GiB", 2),
        ("snapshot", "out-of-memory", 0),
        ("snapshot", "memory-growth", 0),
        ("snapshot", "no-memory-events", 0),
        ("snapshot", "data-loading", 2),
        ("snapshot", "host-oom-kill", 2),
        ("snapshot", "rank-imbalance", 2),
        ("failed", "out-of-memory", 1),
        ("failed", "peak=1MiB", 1),
        ("failed", "peak=80GiB", 2),
        ("failed", "oversized-comm-buffers", 2),
        ("dump", "peak=5MiB", 1),
        ("dump", "peak=80GiB", 2),
        ("dump", "out-of-memory", 2),
        ("dump", "no-memory-events", 1),
        ("no totals", "peak=80GiB", 2),
        ("no totals", "memory-growth", 2),
        ("trace", "step-time=99ms", 1),
        ("trace", "step-time=0.101s", 0),
        ("trace", "data-loading", 0),
        ("trace", "allocator-churn", 0),
        ("trace", "host-bound", 0),
        ("trace", "nvme-wait", 0),
        ("offload", "nvme-wait", 2),
        ("trace", "peak=80GiB", 2),
        ("trace", "out-of-memory", 2),
        ("trace", "straggler", 2),
        ("slow loader", "data-loading", 1),
        ("log", "peak=9GiB", 1),
        ("log", "peak=11GiB", 0),
        ("log", "step-time=400ms", 0),
        ("log", "out-of-memory", 0),
        ("log", "host-oom-kill", 0),
        ("log", "pageable-copies", 2),
        ("killed", "host-oom-kill", 1),
        ("killed", "peak=11GiB", 2),
        ("oom log", "out-of-memory", 1),
        ("oom log", "peak=9GiB", 1),
        ("oom log", "host-oom-kill", 2),
    ],
)
def test_a_gate_on_one_run(gate, inputs, name, text, status):
    done = gate("analyze", inputs[name], text)
    assert done.exit_code == status, done.output
    assert (text in done.stderr, len(done.stderr.splitlines())) == (bool(status), bool(status))
    assert bool(done.stdout) == (status != 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("a", "b", "text", "status"),
    [
        ("trace", "slow loader", "data-loading", 1),
        ("slow loader", "trace", "data-loading", 0),
        ("slow loader", "slow loader", "data-loading", 0),
        ("trace", "slow loader", "pageable-copies", 0),
        ("trace", "slow loader", "precision-change", 0),
        ("trace", "slow loader", "activation-growth", 2),
        ("snapshot", "snapshot", "activation-growth", 0),
        ("snapshot", "snapshot", "not-proven", 0),
        ("snapshot", "snapshot", "more-compute", 2),
        ("log", "log", "data-loading", 2),
        ("dump", "dump", "peak=5%", 2),
        ("snapshot", "failed", "data-loading", 1),
        ("failed", "snapshot", "out-of-memory", 0),
        ("failed", "snapshot", "peak=0%", 0),
        ("failed", "failed", "out-of-memory", 1),
        ("failed", "failed", "peak=5%", 2),
        ("failed", "failed", "regression", 2),
        ("log", "killed", "host-oom-kill", 1),
        ("killed", "log", "host-oom-kill", 0),
    ],
)
def test_a_gate_on_a_diff(gate, inputs, a, b, text, status):
    done = gate("diff", inputs[a], inputs[b], text)
    assert done.exit_code == status, done.output


@pytest.mark.parametrize("text", ["regression", "peak=5%", "activation-growth", "not-proven"])
def test_a_gate_that_compares_is_refused_on_one_run_before_any_reading(gate, text):
    done = gate("analyze", "no-such-run", text)
    assert (done.exit_code, "compares two runs" in done.stderr) == (2, True)


@pytest.mark.parametrize("words", [("analyze", "a"), ("diff", "a", "b")])
def test_a_misspelt_code_is_refused_with_the_right_one(gate, words):
    done = gate(*words, "out-of-memroy")
    assert (done.exit_code, "Did you mean out-of-memory?" in done.stderr) == (2, True)


def test_no_code_passes_on_a_log_that_holds_only_a_config(gate, tmp_path):
    printed = json.dumps({"train_batch_size": 8, "zero_optimization": {"stage": 2}}, indent=4)
    (log := tmp_path / "job.log").write_text(f"[INFO] [config.py:986:print_user_config]   json = {printed}\n")
    passed = {code for code in catalogue() if gate("diff", log, log, code).exit_code != 2}
    assert passed == set()


def test_a_check_that_declares_nothing_gets_its_needs_from_what_it_looks_at():
    def silent(_):
        return None

    assert needs_of(Check("a", "", "", silent, on_time_change=silent)) == (needs.TRACE,)
    assert needs_of(Check("a", "", "", on_memory_change=silent)) == (needs.HISTORY,)
    assert needs_of(Check("a", "", "", silent)) == (needs.HISTORY, needs.TRACE)


def test_a_log_with_no_figures_shows_that_nothing_was_killed_but_other_text_does_not(gate, tmp_path):
    run = ranks(tmp_path / "run", 0)
    (run / "notes.txt").write_text("loss 2.31\n")
    assert gate("analyze", run, "host-oom-kill").exit_code == 2
    (run / "notes.txt").rename(run / "job.log")
    assert gate("analyze", run, "host-oom-kill").exit_code == 0


@pytest.mark.slow
def test_a_finding_across_ranks_fails_a_diff_where_it_is_new(gate, tmp_path):
    even, uneven = ranks(tmp_path / "even", 0, 0), ranks(tmp_path / "uneven", 0, 500)
    assert [gate("analyze", run, "rank-imbalance").exit_code for run in (even, uneven)] == [0, 1]
    pairs = (even, uneven), (uneven, uneven), (uneven, even)
    assert [gate("diff", *pair, "rank-imbalance").exit_code for pair in pairs] == [1, 0, 0]


def test_a_cause_cannot_be_ruled_out_between_different_gpus(gate, tmp_path):
    a, b = sides(tmp_path, timed(), Timed(gpu="NVIDIA A100").steps())
    assert [gate("diff", a, b, text).exit_code for text in ("data-loading", "step-time=5%")] == [2, 0]


HARMS = {
    "absent": lambda file: file.unlink(),
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-20]),
    "empty": lambda file: file.write_bytes(b""),
    "zeros": lambda file: file.write_bytes(bytes(5000)),
}


@pytest.mark.slow
@pytest.mark.parametrize("harm", HARMS)
def test_the_fullest_rank_cannot_be_lost_into_a_pass(gate, tmp_path, harm):
    whole, run = ranks(tmp_path / "whole", 0, 0, 0), ranks(tmp_path / "run", 0, 500, 0)
    assert gate("analyze", run, "peak=200MiB").exit_code == 1
    HARMS[harm](run / "rank1.pickle")
    for done in (
        gate("analyze", run, "peak=200MiB"),
        gate("analyze", run, "out-of-memory"),
        gate("diff", whole, run, "peak=5%"),
        gate("diff", run, whole, "regression"),
    ):
        assert (done.exit_code, "rank1" in done.stderr.replace(" ", "")) == (2, True)
    # What the other ranks show stands, and one rank can be judged by naming it.
    assert gate("analyze", run, "peak=100MiB").exit_code == 1
    assert gate("analyze", run / "rank2.pickle", "peak=200MiB").exit_code == 0


@pytest.mark.slow
@pytest.mark.parametrize("left", [1, 2])
def test_the_last_ranks_are_missed_because_the_other_run_has_them(gate, tmp_path, left):
    done = gate("diff", ranks(tmp_path / "a", 0, 0, 0), ranks(tmp_path / "b", *[0] * left), "peak=5%")
    assert (done.exit_code, "2, which the other run has" in done.stderr) == (2, True)


def traced_ranks(folder, count, world):
    for rank in range(count):
        Timed(rank, world).steps().save(folder, f"rank{rank}.json")
    return folder


@pytest.mark.slow
def test_a_job_states_how_many_ranks_it_had(gate, tmp_path):
    three, two = traced_ranks(tmp_path / "3", 3, 3), traced_ranks(tmp_path / "2", 2, 2)
    assert gate("diff", three, two, "step-time=5% straggler").exit_code == 0
    assert gate("analyze", traced_ranks(tmp_path / "short", 2, 3), "straggler").exit_code == 2


def test_rank_0_alone_passes_and_says_so(gate, tmp_path):
    done = gate("analyze", traced_ranks(tmp_path / "run", 1, 8), "step-time=1s")
    assert (done.exit_code, "judged on 1 of 8 ranks" in done.stdout) == (0, True)


def recorded(folder, host_peak, **facts):
    opening = {"format": "tracekit-sidecar", "version": 1, "rank": 0, "device": "cuda:0"}
    document = opening | {"host": {"peak_resident_bytes": host_peak}, **facts}
    (ranks(folder, 0) / "rank0.tracekit.json").write_text(json.dumps(document))
    return folder


def test_rank_0_alone_does_not_pass_where_the_recorder_had_more(gate, tmp_path):
    done = gate("analyze", recorded(tmp_path / "run", 1, world_size=2, local_world_size=2), "peak=1GiB")
    assert (done.exit_code, "no capture of rank 1" in done.stderr) == (2, True)


@pytest.mark.slow
def test_a_limit_on_the_hosts_memory(gate, tmp_path):
    a, b = recorded(tmp_path / "a", 10 << 30), recorded(tmp_path / "b", 12 << 30)
    assert [gate("analyze", run, "host-peak=11GiB").exit_code for run in (a, b)] == [0, 1]
    assert [gate("diff", a, b, f"host-peak={rise}").exit_code for rise in ("19%", "21%", "1GiB")] == [1, 0, 1]


def test_a_rank_with_a_trace_but_no_memory_does_not_pass_a_gate_on_memory(gate, tmp_path):
    run = ranks(tmp_path / "run", 0)
    traced_ranks(run, 2, 2)
    done = gate("analyze", run, "peak=1GiB")
    assert (done.exit_code, "for rank 1" in done.stderr) == (2, True)
    assert gate("analyze", run, "step-time=1s").exit_code == 0


def test_a_regression_cannot_hide_in_the_trace_that_b_lacks(gate, tmp_path):
    a, b = ranks(tmp_path / "a", 0), ranks(tmp_path / "b", 0)
    traced_ranks(a, 1, 1)
    assert [gate("diff", *pair, "regression").exit_code for pair in ((a, b), (b, a))] == [2, 0]


def test_a_trace_from_before_kineto_cannot_clear_copies_that_it_does_not_record(gate, tmp_path):
    events = [
        {"name": "mm", "ph": "X", "ts": 1, "dur": 600, "tid": 0, "pid": f"{on} functions"} for on in ("CPU", "CUDA")
    ]
    (trace := tmp_path / "old.json").write_text(json.dumps(events))
    assert [gate("analyze", trace, text).exit_code for text in ("pageable-copies", "step-time=1s")] == [2, 0]


def test_a_file_cut_short_does_not_pass(gate, tmp_path, inputs):
    (trace := tmp_path / "trace.json").write_bytes(inputs["trace"].read_bytes()[:-200])
    (log := tmp_path / "job.log.gz").write_bytes(gzip.compress(inputs["log"].read_bytes())[:-9])
    for done in (gate("analyze", trace, "step-time=1s"), gate("analyze", log, "out-of-memory")):
        assert (done.exit_code, "truncated" in done.stderr) == (2, True)


def test_a_damaged_snapshot_is_not_made_up_for_by_a_log(gate, tmp_path, inputs):
    shutil.copy(inputs["log"], tmp_path)
    (tmp_path / "snapshot.pickle").write_bytes(inputs["snapshot"].read_bytes()[:-20])
    assert gate("analyze", tmp_path, "peak=80GiB").exit_code == 2


def test_scripts_markers_and_empty_logs_beside_a_run_change_nothing(gate, tmp_path):
    a, b = ranks(tmp_path / "a", 0), ranks(tmp_path / "b", 0)
    (b / "retry.py").write_text('import torch\n\nif "CUDA error: out of memory" in text:\n    retry()\n')
    for name in ("_SUCCESS", "job.err", "rank0.log"):
        (b / name).touch()
    assert gate("diff", a, b, "regression out-of-memory").exit_code == 0


def test_each_form_of_output_gives_every_gates_outcome(cli, inputs):
    command = ["analyze", inputs["snapshot"], "--fail-on=peak=100MiB", "--fail-on=step-time=1s"]
    command.append("--fail-on=out-of-memory")
    done = cli(*command, "--json")
    assert done.exit_code == 1
    assert [one["result"] for one in json.loads(done.stdout)["gates"]] == ["failed", "not_judged", "passed"]
    assert "failed on peak=100MiB: peak is 120 MiB on rank 0, cuda:0, 20 MiB over the limit" in done.stderr
    assert "could not judge step-time=1s" in done.stderr
    headings = [line for line in cli(*command, "--markdown").stdout.splitlines() if line.startswith("### ")]
    assert headings[:3] == ["### Failed the gate", "### Could not be judged", "### Other gates passed"]
    assert "Failed the gate" in cli(*command).stdout


def test_markdown_of_one_run_needs_no_gate(cli, inputs):
    text = cli("analyze", inputs["failed"], "--markdown").stdout
    assert text.startswith("### Out of memory")
    assert text.rstrip().endswith("failed.pickle.")
    assert cli("analyze", inputs["failed"], "--markdown", "--json").exit_code == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("candidate", "status", "heading"),
    [
        ("snapshot", 0, "Passed the gate"),
        ("failed", 1, "Failed the gate"),
        ("trace", 2, "The gate could not be judged"),
    ],
)
def test_the_ready_workflow_has_a_comment_and_the_status_for_each_result(tmp_path, inputs, candidate, status, heading):
    workflow = yaml.safe_load((Path(__file__).parents[2] / "examples/gate-pull-request.yml").read_text())
    (step,) = (step for step in workflow["jobs"]["compare"]["steps"] if step.get("id") == "diff")
    (tmp_path / "base.json").write_text(json.dumps(tracekit.analyze(inputs["snapshot"]).to_dict()))
    (tmp_path / "candidate").mkdir()
    shutil.copy(inputs[candidate], tmp_path / "candidate")
    files = {"RUNNER_TEMP": tmp_path, "GITHUB_STEP_SUMMARY": tmp_path / "summary", "GITHUB_OUTPUT": tmp_path / "output"}
    script = f'tracekit() {{ "{sys.executable}" -m tracekit "$@"; }}\n{step["run"]}'
    done = subprocess.run(["bash", "-e", "-c", script], env=os.environ | files | {"GATES": "peak=5% out-of-memory"})
    assert done.returncode == status
    assert (tmp_path / "report/comment.md").read_text().startswith(f"### {heading}\n")
    assert (tmp_path / "output").read_text() == f"status={status}\n"
