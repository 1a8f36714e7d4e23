"""When a run slowed down, from each source of step times, and what must not be taken for that."""

import random
import re

import pytest

import tracekit
from tests.builders import GIB, findings, first_device
from tests.files import analyze, write
from tests.log_texts import found, timed_bar, timer_lines
from tests.timed import step_file
from tracekit.evidence.series import MAX_ROWS


def noisy(lengths, share=0.05):
    rng = random.Random(0)
    return [length * rng.uniform(1 - share, 1 + share) for length in lengths]


def megatron(step_ms, batches=None, every=10):
    return "".join(
        f" iteration {every * (index + 1):8}/ 99999 | elapsed time per iteration (ms): {length:.1f} | "
        f"global batch size: {batches[index] if batches else 64:5} | lm loss: 1.0E+01 |\n"
        for index, length in enumerate(step_ms)
    )


def swift(step_seconds):
    lines, clock = [], 0
    for step, seconds in enumerate(step_seconds, 1):
        clock += seconds
        elapsed = f"{clock // 3600}h {clock // 60 % 60}m {clock % 60}s"
        lines.append(
            f"{{'global_step/max_steps': '{step}/9999', 'elapsed_time': '{elapsed}', 'memory(GiB)': {seconds}.5}}\n"
        )
    return "".join(lines)


def first_slow_step(finding):
    return int(re.search(r"step ([\d,]*\d)", finding["title"])[1].replace(",", ""))


@pytest.mark.parametrize(
    ("text", "step", "within", "change"),
    [
        (timer_lines([100] * 300 + [150] * 200), 301, 0, "from 100 ms to 150 ms"),
        (timer_lines([100] * 30_000 + [130] * 9_000), 30_001, 1, "from 100 ms to 130 ms"),
        (timer_lines([900, 400] + [100] * 298 + [150] * 200), 301, 0, "from 100 ms to 150 ms"),
        (timed_bar([2] * 700 + [5] * 300), 701, 2, "from 2,000 ms to 5,000 ms"),
        (megatron([100] * 50 + [200] * 30), 501, 0, "from 100 ms to 200 ms"),
        (swift([2] * 700 + [5] * 300), 701, 2, "from 2,000 ms to 5,000 ms"),
        (timer_lines([100] * 300 + [200] * 100 + [100] * 300), 301, 0, "until step 400: from 100 ms to 200 ms"),
        (timer_lines([100] * 300 + [160] * 200 + [900] * 8 + [160] * 90), 301, 0, "from 100 ms to 160 ms"),
        (timed_bar([2] * 400 + [4] * 600).replace("{'loss': 1.2}", "", 499), 401, 2, "from 2,000 ms to 4,000 ms"),
        (megatron([100] * 90) + megatron([200] * 90).split("\n", 50)[50], 501, 0, "from 100 ms to 200 ms"),
    ],
    ids=[
        "timers",
        "merged rows",
        "after warm-up",
        "bar",
        "Megatron",
        "ms-swift",
        "recovers",
        "a stall",
        "a late loss",
        "resumed",
    ],
)
def test_it_says_from_which_step_and_by_how_much(tmp_path, text, step, within, change):
    finding = found(tmp_path, text)["slowdown"]
    assert abs(first_slow_step(finding) - step) <= within
    assert change in finding["title"]


def test_it_names_the_timer_that_grew_and_the_time_lost(tmp_path):
    evidence = found(tmp_path, timer_lines([100] * 300 + [400] * 2000))["slowdown"]["evidence"]
    assert "10.0 minutes" in evidence
    assert evidence.endswith("\nbackward from 60 ms to 360 ms")


def test_a_gradual_one_is_told_from_a_sudden_one(tmp_path):
    finding = found(tmp_path, timer_lines(noisy([100] * 1000 + [100 + step / 10 for step in range(2000)], 0.02)))[
        "slowdown"
    ]
    assert "gradually" in finding["title"]
    assert 950 < first_slow_step(finding) < 1100


def test_epochs_count_on(tmp_path):
    text = "".join(timed_bar([1 if epoch < 6 else 2] * 100, f"Epoch {epoch}:") for epoch in range(10))
    assert abs(first_slow_step(found(tmp_path, text)["slowdown"]) - 601) <= 2


def with_evaluation(every, seconds, steps=3000):
    evaluation = timed_bar([seconds / 50] * 50).replace("{'loss': 1.2}", "") + "{'eval_loss': 1.0}\n"
    lines = timed_bar([1 + seconds * (step % every == 0 < step) for step in range(steps)]).split("\r")[1:]
    return "".join(f"\r{line}{evaluation * (step % every == 0)}" for step, line in enumerate(lines, 1))


@pytest.mark.parametrize(
    "text",
    [
        timer_lines(noisy([100] * 3000, 0.3)),
        timer_lines([5000, 900, 300] + [100] * 500),
        timer_lines([200] * 300 + [100] * 300),
        timer_lines([100] * 500 + [9000] * 3),
        timer_lines([100] * 300 + [115] * 300),
        timer_lines([100 + 4 * (step % 50) for step in range(3000)]),
        timer_lines(([100] * 200 + [200] * 200) * 6),
        ("OVERFLOW! Rank 0 Skipping step.\n" + timer_lines([50])) * 30 + timer_lines([100] * 300),
        with_evaluation(500, 600),
        with_evaluation(100, 45),
        timed_bar([0.01] * 30_000 + [1] * 500, every=10).replace("{'loss': 1.2}", "", 3000),
        megatron([100] * 30 + [200] * 30, [32] * 30 + [64] * 30),
    ],
    ids=[
        "noise",
        "warm-up",
        "faster",
        "the end",
        "small",
        "sawtooth",
        "rhythm",
        "overflow",
        "evaluation",
        "frequent saving",
        "resuming",
        "ramp",
    ],
)
def test_it_stays_silent(tmp_path, text):
    analysis = analyze(tmp_path, text)
    assert first_device(analysis)["time"]
    assert "slowdown" not in findings(analysis)


def test_a_bar_that_is_not_trainings_gives_no_step_time(tmp_path):
    text = timed_bar([1] * 500).replace("{'loss': 1.2}", "") + "step 1 failed\nKilled\n"
    assert first_device(analyze(tmp_path, text))["time"] is None


def test_a_long_log_gives_a_short_table_with_every_step(tmp_path):
    analysis = analyze(tmp_path, timer_lines([100] * 30_000 + [300] * 10_000))
    assert len(analysis.series) <= MAX_ROWS
    assert analysis.series["steps"].sum() == 40_000
    time = first_device(analysis)["time"]
    assert (time["steps"], time["step_ms"]) == (40_000, 150)


def test_memory_is_followed_beside_the_time(tmp_path):
    analysis = analyze(tmp_path, swift([2] * 700 + [5] * 300))
    assert analysis.series["reserved_bytes"].max() == 5.5 * GIB
    assert "reserved memory rose too, from 2.50 GiB to 5.50 GiB" in findings(analysis)["slowdown"]["evidence"]


@pytest.mark.parametrize(("lengths", "status"), [([100] * 99, 0), ([100] * 50 + [200] * 50, 1), ([100] * 9, 2)])
def test_its_gate_needs_enough_steps(tmp_path, cli, lengths, status):
    assert cli("analyze", write(tmp_path, timer_lines(lengths)), "--fail-on", "slowdown").exit_code == status


@pytest.mark.slow
def test_the_plot_and_the_page_have_both_series(tmp_path, cli):
    log, page, plot = write(tmp_path, swift([2] * 700 + [5] * 300)), tmp_path / "a.html", tmp_path / "a.svg"
    assert cli("analyze", log, "--html", page, "--plot", plot).exit_code == 0
    for text in (page.read_text(), plot.read_text()):
        assert "Step time over the run" in text
        assert "Memory over the run" in text


@pytest.mark.parametrize("title", ["", "Val epoch:"])
def test_an_evaluation_with_more_steps_is_not_taken_for_training(tmp_path, title):
    evaluation = timed_bar([0.25] * 400, title).replace("{'loss': 1.2}", "") + "{'eval_loss': 1.0}\n"
    text = "".join(timed_bar([2] * 100, total=100) + evaluation for _ in range(3))
    assert first_device(analyze(tmp_path, text))["time"]["step_ms"] == pytest.approx(2000, rel=0.01)


def test_the_bar_inside_a_bar_of_epochs_counts_the_steps(tmp_path):
    epochs = timed_bar([30] * 8, "Epochs:").split("\r")[1:]
    text = "".join(timed_bar([0.3] * 100).replace("{'loss': 1.2}", "") + line for line in epochs)
    assert first_device(analyze(tmp_path, text))["time"]["step_ms"] == pytest.approx(300, rel=0.02)


def test_a_recordings_own_steps_show_a_slowdown(tmp_path):
    finding = findings(tracekit.analyze(step_file(tmp_path, [100] * 300 + [150] * 200)))["slowdown"]
    assert first_slow_step(finding) == 301


def test_the_screen_gives_a_step_time_that_nothing_divides(tmp_path):
    assert str(analyze(tmp_path, timed_bar([2] * 100))).startswith("A step takes 2,000 ms")
