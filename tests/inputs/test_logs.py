"""Several runs in one log, and readings from set-up."""

import pytest
from click.testing import CliRunner

import tracekit
from tests.builders import GIB, first_device, notes
from tests.files import analyze, parse, write
from tests.log_texts import TO_THE_LOGITS, bar, message, traceback
from tests.parsers.log.test_logs import timers, usage
from tracekit.cli import main

ENGINE = "[Rank 0] DeepSpeed info: version=0.16.0, git-hash=unknown\n"
FAILURE = traceback(TO_THE_LOGITS, message())


def run(step, peak=2.5, parameters=1000):
    return f"trainable params: {parameters}\n{ENGINE}{usage('end of step', peak=peak)}{timers(step, step, step)}"


def test_the_last_run_is_read_and_the_others_are_told_of(tmp_path):
    analysis = analyze(tmp_path, run(5) + FAILURE + run(70), "job.log")
    device = first_device(analysis)
    assert (device["oom"], device["time"]["step_ms"]) == (None, 100)
    assert "Run 1, from line 1, ran out of memory; run 2, from line 22, shows no failure" in notes(analysis)


def test_two_runs_of_one_log_are_compared(tmp_path):
    log = write(tmp_path, run(5) + run(55, peak=3.0), "job.log")
    diff = tracekit.diff(log / "run1", log / "run2").to_dict()
    assert (diff["memory"]["peak_delta_bytes"], diff["time"]["step_delta_ms"]) == (GIB / 2, 50)


def test_what_a_run_prints_before_its_engine_starts_is_its_own(tmp_path):
    last = parse(tmp_path, run(5, parameters=111) + run(5, parameters=222))
    assert [log.facts.parameters for log in (*last.earlier, last)] == [111, 222]


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (ENGINE * 4 + timers(5, 5), 1),
        ("***** Running training *****\n" * 8 + bar(1, 9), 1),
        (("***** Running training *****\n" + bar(1, 500) + "\n") * 3, 3),
        (("Setting OMP_NUM_THREADS environment variable\n" + FAILURE) * 2, 2),
        ("".join(f"node{n}: Setting OMP_NUM_THREADS environment variable\n{FAILURE}" for n in (1, 2)), 1),
    ],
    ids=["several engines", "every rank", "trials", "relaunch", "a late machine"],
)
def test_an_opening_starts_a_run_only_after_work(tmp_path, text, count):
    assert parse(tmp_path, text).number == count


def test_a_restart_that_printed_nothing_yet_does_not_hide_the_failure(tmp_path):
    assert first_device(analyze(tmp_path, ENGINE + FAILURE + ENGINE))["oom"]


@pytest.mark.parametrize(
    ("text", "words"), [(run(5) * 2, "holds 2 runs, so there is no run 3"), ('{"zero_optimization": {}}', "not a log")]
)
def test_a_run_that_is_not_there_is_refused(tmp_path, text, words):
    with pytest.raises(tracekit.TracekitError, match=words):
        tracekit.analyze(write(tmp_path, text) / "run3")


def test_the_peak_is_trainings_even_where_set_up_went_higher(tmp_path):
    analysis = analyze(tmp_path, usage("After initializing optimizer states", peak=3.0) + usage("after backward"))
    peak = first_device(analysis)["peak"]
    assert (peak["bytes"], peak["setup_only"]) == (2.5 * GIB, False)
    assert "Set-up reached 3.00 GiB" in notes(analysis)


@pytest.mark.parametrize("text", [usage("After initializing ZeRO optimizer"), usage("ready") + timers(5, 5, 5)])
def test_readings_from_set_up_give_only_a_least_peak(tmp_path, text):
    analysis = analyze(tmp_path, text)
    assert first_device(analysis)["peak"]["setup_only"]
    assert str(analysis).startswith("The log does not show training's peak")


def test_set_ups_peak_is_not_compared_with_trainings(tmp_path):
    before = write(tmp_path, usage("Stage 3 initialize beginning", peak=1.5) + timers(5, 5, 5), "a.log")
    diff = tracekit.diff(before, write(tmp_path, run(5), "b.log")).to_dict()
    assert (diff["memory"], diff["regression"]) == (None, False)


@pytest.mark.parametrize(("label", "status"), [("end of step", 0), ("Stage 3 initialize beginning", 2)])
def test_a_reading_from_set_up_passes_no_gate_on_the_peak(tmp_path, label, status):
    log = write(tmp_path, run(5) + ENGINE + usage(label))
    assert CliRunner().invoke(main, ["analyze", f"{log}/run2", "--fail-on", "peak=70GiB"]).exit_code == status
