"""A stored `analyze --json` as one side of a diff. The answer to expect is the one that the captures give."""

import gzip
import json
import shutil
import zipfile
from dataclasses import replace
from functools import cache

import pytest
from click.testing import CliRunner

import tracekit
from tests.builders import FIXTURES, config
from tests.released.interface import baseline_keys
from tests.server import serving
from tests.timed import Timed, timer_log
from tracekit.cli import main
from tracekit.findings import catalogue
from tracekit.findings.finding import needs_of
from tracekit.gates.gate import MEASURES, gate_for_diff, needs_of_gates
from tracekit.gates.on_diff import judge_diff
from tracekit.report import terminal
from tracekit.report.export.json_documents import diff_document, run_document, with_gates
from tracekit.report.export.json_text import to_json
from tracekit.report.screens import diff as diff_screen
from tracekit.runs.compare import compare
from tracekit.runs.load import load_run
from tracekit.runs.workers import Workers

GATES = [gate_for_diff(text) for text in (*catalogue(), "regression", *(f"{name}=5%" for name in MEASURES))]
BASE, SLOWER = FIXTURES / "time-zero2", FIXTURES / "time-zero2-offload"


@cache
def run_at(path):
    return load_run([path], workers=Workers(1)).without_tables()


def text_of(path):
    return to_json(run_document(run_at(path)))


def store(folder, path, name="base.json"):
    (folder / name).write_text(text_of(path))
    return folder / name


def answer(a, b):
    comparison = compare(a, b)
    document = with_gates(diff_document(comparison), [judge_diff(gate, comparison) for gate in GATES])
    return document, terminal.render(diff_screen.screen(comparison).everything())


def check_agreement(folder, a, b):
    """Checks both directions, with either side stored and with both."""
    live = [run_at(a), run_at(b)]
    stored = [
        replace(load_run([store(folder, path, f"{side}.json")], for_diff=True), name=run_at(path).name)
        for side, path in enumerate((a, b))
    ]
    for before, after in ((0, 1), (1, 0)):
        expected = answer(live[before], live[after])
        assert answer(stored[before], live[after]) == expected
        assert answer(live[before], stored[after]) == expected
        assert answer(stored[before], stored[after]) == expected


def refusal(cli, *arguments):
    result = cli(*arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    return result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "pair",
    [
        ("time-zero2", "time-zero2-offload"),
        ("time-prefetch", "time-no-prefetch"),
        ("time-zero2", "time-loader"),
        ("mlp-plain", "mlp-offload-all"),
        ("t5-plain", "t5-zero3-offload"),
        ("ranks-even", "ranks-slow-loader"),
        ("ranks-even", "ranks-pauses"),
        ("zero2-ranks", "zero2-accumulate"),
        ("oom-buckets-fixed", "oom-buckets"),
        ("plain-gpt2", "oom-leak"),
        ("walked-views", "walked-retained-graph"),
        ("steps-alone", "steps-late-trace"),
        ("plan-1", "plain-gpt2"),
        ("field/slurm-exceeded-limit", "field/logits-cross-entropy"),
        ("released/graph-profile-1.json", "released/graph-profile-1.json"),
    ],
    ids="+".join,
)
def test_real_runs_compare_alike_stored_or_not(tmp_path, pair):
    check_agreement(tmp_path, *(FIXTURES / name for name in pair))


def test_logs_compare_alike_stored_or_not(tmp_path):
    slower = timer_log(tmp_path / "b.log", bwd=400, peak=20.0, version="0.18.5")
    check_agreement(tmp_path, timer_log(tmp_path / "a.log"), slower)


def test_runs_of_another_step_length_in_each_ranks_log_compare_alike_stored_or_not(tmp_path):
    for side, slowest in (("a", 1), ("b", 2)):
        (tmp_path / side).mkdir()
        for rank in range(3):
            timer_log(tmp_path / side / f"rank{rank}.log", bwd=200 + 100 * slowest * (rank == slowest))
    check_agreement(tmp_path, tmp_path / "a", tmp_path / "b")


def ranks(folder, count, late=None):
    """Writes a job in which the rank `late` loads data while the others wait for it."""
    folder.mkdir()
    for rank in range(count):

        def work(trace, rank=rank):
            if rank == late:
                trace.load(80)
            trace.collective(5 if late in (None, rank) else 85)

        Timed(rank, count).steps(work).save(folder, f"rank{rank}.json")
    return folder


@pytest.mark.slow
def test_many_ranks_take_little_room_and_still_name_the_late_one(tmp_path):
    even, late = ranks(tmp_path / "even", 64), ranks(tmp_path / "late", 64, late=41)
    check_agreement(tmp_path, even, late)
    baseline = json.loads(text_of(late))["baseline"]
    finding = tracekit.diff(tmp_path / "0.json", tmp_path / "1.json").to_dict()["findings"][0]
    assert (finding["code"], finding["rank"]) == ("straggler", 41)
    assert sum(device["is_detailed"] for device in baseline["devices"]) <= 3
    assert len(json.dumps(baseline)) < 64 * 2000


def test_without_its_detailed_rank_a_stored_run_gives_the_figures_and_names_no_cause(tmp_path):
    even, late = ranks(tmp_path / "even", 3), ranks(tmp_path / "late", 3, late=2)
    (late / "rank0.json").write_text("")
    expected, _ = answer(run_at(even), run_at(late))
    found, _ = answer(load_run([store(tmp_path, even)], for_diff=True), run_at(late))
    assert found["time"] == expected["time"] | {"by_operator": [], "by_kernel": []}
    assert [finding["code"] for finding in found["findings"]] == ["not-proven"]
    assert {gate["result"] for gate in found["gates"]} == {"not_judged"}


def test_what_was_missing_from_the_stored_run_still_keeps_a_gate_from_passing(tmp_path, cli):
    whole, lacking = ranks(tmp_path / "whole", 3), ranks(tmp_path / "lacking", 3)
    (lacking / "rank1.json").write_text("")
    assert "rank1.json" in refusal(cli, "diff", store(tmp_path, lacking), whole, "--fail-on", "step-time=10%")


def test_a_gate_on_a_finding_that_is_newer_than_the_stored_run_is_not_judged(tmp_path, cli):
    document = json.loads(text_of(BASE))
    document["baseline"]["coverage"]["checks"].remove("data-loading")
    (tmp_path / "older.json").write_text(json.dumps(document))
    assert cli("diff", BASE, store(tmp_path, BASE), "--fail-on", "data-loading").exit_code == 0
    assert "did not look for" in refusal(cli, "diff", BASE, tmp_path / "older.json", "--fail-on", "data-loading")


def test_needs_of_one_name_ask_for_the_same_evidence():
    needs = [need for check in catalogue().values() for need in needs_of(check)]
    needs += [measure.need for measure in MEASURES.values()]
    assert [need.what for need in needs if need.met_by is not needs_of_gates()[need.name].met_by] == []


def test_every_key_of_the_baseline_is_documented():
    manual = (FIXTURES.parent / "docs/json.md").read_text()
    keys = {line.rpartition(".")[2] for line in baseline_keys() if "." in line and "[" not in line}
    assert sorted(key for key in keys if f"`{key}`" not in manual) == []


def test_a_configs_own_texts_are_not_stored_and_do_not_count_as_changed(tmp_path):
    (run := tmp_path / "run").mkdir()
    Timed().steps().save(run)
    path = config(run, stage=2)
    own = {"wandb": {"project": "moonshot", "api_key": "hunter2"}, "notes": "ask-alice"}
    path.write_text(json.dumps(json.loads(path.read_text()) | own))
    stored = store(tmp_path, run)
    assert "wandb.project" in stored.read_text()
    assert [text for text in ("moonshot", "hunter2", "ask-alice", str(tmp_path)) if text in stored.read_text()] == []
    assert tracekit.diff(stored, run).to_dict()["settings"] == []


SAVED_AS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "PowerShell 5": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "one line": lambda text: json.dumps(json.loads(text), separators=(",", ":")).encode(),
    "sorted keys": lambda text: json.dumps(json.loads(text), sort_keys=True, indent="\t").encode(),
    "only floats": lambda text: json.dumps(json.loads(text, parse_int=float)).encode(),
    "keys of its own": lambda text: json.dumps({"commit": {"id": "abc"}, **json.loads(text), "gates": []}).encode(),
}


@pytest.fixture(scope="module")
def expected():
    return diff_document(compare(run_at(BASE), run_at(SLOWER)))


def against_slower(path):
    return diff_document(compare(load_run([path], for_diff=True), run_at(SLOWER)))


@pytest.mark.parametrize("way", SAVED_AS)
def test_it_is_read_however_it_was_saved(tmp_path, expected, way):
    (tmp_path / "job.log").write_bytes(SAVED_AS[way](text_of(BASE)))
    assert against_slower(tmp_path / "job.log") == expected


def test_it_is_read_from_a_folder_an_archive_a_url_and_standard_input(tmp_path, expected):
    (folder := tmp_path / "artifact").mkdir()
    (folder / "errors.txt").touch()
    with zipfile.ZipFile(tmp_path / "artifact.zip", "w") as archive:
        archive.write(store(folder, BASE), "report/base.json")
    assert against_slower(folder) == against_slower(tmp_path / "artifact.zip") == expected
    with serving() as server:
        server.put("ci", folder)
        assert tracekit.diff(server.url("http", "ci/base.json"), SLOWER).to_dict() == expected
    piped = CliRunner().invoke(main, ["diff", "-", str(SLOWER), "--json"], input=text_of(BASE))
    assert json.loads(piped.stdout) == expected


def test_beside_captures_it_is_passed_over(tmp_path):
    shutil.copytree(SLOWER, tmp_path / "run")
    store(tmp_path / "run", BASE)
    assert against_slower(tmp_path / "run")["time"]["step_delta_ms"] == 0


def test_it_does_not_stand_in_for_a_capture_that_is_empty(tmp_path, cli):
    store(tmp_path, BASE)
    (tmp_path / "rank0.trace.json").touch()
    assert "the file is empty" in refusal(cli, "diff", BASE, tmp_path, "--fail-on", "regression")


def test_a_folder_of_several_asks_which(tmp_path, cli):
    store(tmp_path, BASE, "monday.json")
    store(tmp_path, SLOWER, "tuesday.json")
    assert "monday.json" in refusal(cli, "diff", tmp_path, BASE)


def test_other_commands_refuse_it_and_a_diff_refuses_their_json(tmp_path, cli, expected):
    assert "give it to `tracekit diff`" in refusal(cli, "analyze", store(tmp_path, BASE))
    for document in (expected, {"schema": 1, "peak_bytes": 1}, {"schema": 1, "candidates": []}):
        (tmp_path / "other.json").write_text(to_json(document))
        assert "only that of `tracekit analyze --json`" in refusal(cli, "diff", tmp_path / "other.json", BASE)


def edited(folder, path, value):
    """Stores the base run with another value at a dotted path."""
    document = part = json.loads(text_of(BASE))
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
    for key in parents:
        part = part[key]
    part[last] = value
    (folder / "edited.json").write_text(json.dumps(document))
    return folder / "edited.json"


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("schema", 2, "Upgrade tracekit"),
        ("schema", "1", "$.schema"),
        ("baseline.version", 2, "Upgrade tracekit"),
        ("devices", [], "$.devices"),
        ("devices.0.peak.bytes", "20 GiB", "$.devices[0].peak.bytes"),
        ("devices.0.peak.bytes", -1, "$.devices[0].peak.bytes"),
        ("devices.0.peak.reserved_bytes", 10**30, "$.devices[0].peak.reserved_bytes"),
        ("devices.0.peak.bytes", 1, "do not sum to the peak"),
        ("devices.0.peak", None, "the peak is missing"),
        ("devices.0.time.step_ms", 1, "do not sum to the step"),
        ("devices.0.time.step_ms", float("nan"), "NaN is no figure"),
        ("devices.0.rank", 5, "its devices are not those"),
        ("findings", [], "its findings are not those"),
        ("baseline.timings.0.steps.compute.0", 1, "not the mean of the steps"),
        ("baseline.timings.0.steps.compute", [], "an item for each step"),
        ("baseline.devices.0.job", 9, "is missing from `baseline`"),
        ("baseline.jobs.0.frameworks", ["jax"], "no framework 'jax'"),
    ],
)
def test_an_edited_file_is_refused_with_the_place(tmp_path, cli, path, value, words):
    message = refusal(cli, "diff", edited(tmp_path, path, value), BASE)
    assert "edited.json" in message
    assert words in message


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_that_is_cut_short_is_refused(tmp_path, cli, pack):
    data = pack(text_of(BASE).encode())
    (tmp_path / "cut.json").write_bytes(data[: len(data) // 2])
    assert "cut short" in refusal(cli, "diff", tmp_path / "cut.json", BASE)


@pytest.mark.slow
def test_its_text_stays_text_in_every_report(tmp_path, cli):
    note = "<script>alert(1)</script> {0.__class__} \x1b[2J [x](http://example.invalid) HF_TOKEN=hunter2hunter2"
    page, plot = tmp_path / "diff.html", tmp_path / "diff.png"
    arguments = "diff", edited(tmp_path, "baseline.notes", [note]), SLOWER
    comment = cli(*arguments, "--markdown", "--html", page, "--plot", plot).stdout
    (shown,) = [text for text in json.loads(cli(*arguments, "--json").stdout)["notes"] if "alert" in text]
    assert "{0.__class__}" in shown
    assert "hunter2" not in shown + comment + page.read_text()
    assert "\x1b" not in comment
    assert "<script>alert" not in page.read_text()
    assert plot.read_bytes().startswith(b"\x89PNG")
