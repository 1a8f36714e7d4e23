"""A saved plan is read as any capture is, with no torch, and is always called simulated."""

import json
import subprocess
import sys
from itertools import accumulate

import pytest

import tracekit
from tests.builders import FIXTURES

PLAN = FIXTURES / "plan-1"
STORED = json.loads((PLAN / "plan.json").read_text())


def test_plan_1_opens_whole():
    changes = sorted(
        (instant, change)
        for start, end, size, *_ in STORED["blocks"]
        for instant, change in ((start, size), (end, -size))
        if instant is not None
    )
    analysis = tracekit.analyze(PLAN)
    assert STORED["version"] == 1
    assert analysis.allocations.height == len(STORED["blocks"])
    assert analysis.whatif().peak_bytes == max(accumulate(change for _, change in changes))


@pytest.mark.parametrize(
    "command",
    [["analyze"], ["analyze", "--markdown"], ["whatif", "--set", "micro_batch=1"], ["tune"], ["diff", PLAN]],
    ids=lambda command: " ".join(map(str, command[:2])).replace(str(FIXTURES), ""),
)
def test_each_screen_says_that_it_is_simulated(cli, command):
    assert "simulated" in cli(*command, PLAN).stdout


@pytest.mark.parametrize("options", [["analyze", "--html"], ["export", "--perfetto", "-o"]], ids=["page", "perfetto"])
def test_each_file_says_that_it_is_simulated(tmp_path, cli, options):
    written = tmp_path / ("page.html" if "--html" in options else "trace.json")
    cli(*options, written, PLAN)
    assert "simulated" in written.read_text().lower()


def test_a_gate_trips_on_a_plan_that_lacks_room(cli):
    assert cli("analyze", PLAN, "--fail-on", "plan-does-not-fit").exit_code == 1


def test_a_shorter_sequence_may_fit_and_a_longer_one_is_not_proven():
    analysis = tracekit.analyze(PLAN)
    assert analysis.whatif(gpu="H100", sequence_length=1024).fits
    assert analysis.whatif(gpu="H100", sequence_length=4096).fits is None


@pytest.mark.slow
def test_reading_it_imports_no_torch():
    program = (
        f"import sys, tracekit; run = tracekit.analyze({str(PLAN)!r}); str(run), run.whatif(zero_stage=2), run.tune();"
        "tracekit.diff(run, run); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "Upgrade tracekit"),
        ({"blocks": []}, "it has no blocks"),
        ({"blocks": [[5, 4, 512, 0]]}, "ends before it starts"),
        ({"stacks": []}, "damaged"),
        ({"frames": 3}, "damaged"),
        ({"job": STORED["job"] | {"settings": {"micro_batch": "2x"}}}, "damaged"),
    ],
)
def test_a_damaged_plan_is_refused(tmp_path, change, words):
    (tmp_path / "plan.json").write_text(json.dumps(STORED | change))
    with pytest.raises(tracekit.TracekitError, match=words):
        tracekit.analyze(tmp_path / "plan.json")
