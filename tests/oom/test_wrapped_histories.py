"""Real histories with their start dropped, as a full ring buffer drops it."""

import gzip
import pickle
import re
from itertools import product

import pytest

import tracekit
from tests.builders import FIXTURES, findings, first_device

pytestmark = pytest.mark.slow


def tail(folder, case, share):
    snapshot = pickle.loads(gzip.decompress((FIXTURES / case / "rank0.snapshot.pickle.gz").read_bytes()))
    history = snapshot["device_traces"][0]
    del history[: round(len(history) * (1 - share))]
    (folder / "snapshot").write_bytes(pickle.dumps(snapshot))
    return tracekit.analyze(folder / "snapshot")


CAUSES = {"oom-leak": "leak", "oom-fragmentation": "fragmentation", "oom-gathered": "gathered_parameters"}
SHARES = (0.15, 0.45, 0.75)


@pytest.mark.parametrize("share", SHARES)
@pytest.mark.parametrize("case", CAUSES)
def test_the_cause_stays(tmp_path, case, share):
    analysis = tail(tmp_path, case, share)
    assert first_device(analysis)["oom"]["cause"] == CAUSES[case]
    assert ("expandable_segments" in findings(analysis)["out-of-memory"]["fix"]) == (CAUSES[case] == "fragmentation")


REFUSED = pytest.mark.xfail(
    reason="so little of the history lacks the model's size or its layers, and whatif refuses",
    strict=True,
    raises=tracekit.TracekitError,
)


@pytest.mark.parametrize(
    ("case", "share"),
    [
        *product(["oom-leak", "oom-fragmentation"], SHARES),
        pytest.param("oom-gathered", 0.15, marks=REFUSED),
        pytest.param("oom-gathered", 0.45, marks=REFUSED),
        ("oom-gathered", 0.75),
    ],
)
def test_no_estimate_is_below_what_was_held(tmp_path, case, share):
    analysis = tail(tmp_path, case, share)
    oom = first_device(analysis)["oom"]
    assert analysis.whatif().to_dict()["peak_bytes"] >= 0.98 * (oom["live_bytes"] + oom["request_bytes"])


def test_a_leak_counts_as_many_passes_as_the_whole_history_shows(tmp_path):
    wrapped, whole = (findings(tail(tmp_path, "oom-leak", share))["out-of-memory"]["evidence"] for share in (0.15, 1))
    assert re.search(r"^\d+ batches left .*", whole, re.MULTILINE)[0] in wrapped.splitlines()


@pytest.mark.parametrize("share", [0.4, 0.5, 0.6])
def test_a_history_that_opens_in_mid_step_predicts_as_the_whole_one_does(tmp_path, share):
    found = tail(tmp_path, "zero2-llama-530m", share).whatif(micro_batch="2x").to_dict()
    whole = tracekit.analyze(FIXTURES / "zero2-llama-530m").whatif(micro_batch="2x").to_dict()
    assert found["peak_bytes"] == pytest.approx(whole["peak_bytes"], rel=0.01)
