"""The first screen: what it opens with, how long it is, and where each note and each edit stands."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracekit
from tests.advice import codes
from tests.builders import BUILD, FIXTURES, FORWARD, GIB, MIB, Snapshot, findings, oom_log, stack
from tests.findings.test_waiting import small_kernels
from tests.queued import queued
from tracekit.findings import cpu_optimizer
from tracekit.fix_catalogue import for_speed
from tracekit.fixes.instructions import Instruction
from tracekit.report import markdown, terminal
from tracekit.report.blocks import Advice, Headline, Row, Screen, Table
from tracekit.report.first_screen import first_screen
from tracekit.vocabulary import categories, step_parts
from tracekit.vocabulary.edits import config, script
from tracekit.vocabulary.note import Importance, NoteKind

FIX = Instruction("do this", (config('"a": 1,\n"b": 2', "under c"), script("d()")), "e.py:1: f", ("g",), "saves 1", "2")
IDENTIFIERS = re.compile(
    "|".join(rf"(?<![\w.]){name}\b" for name in (*categories.MEANINGS, *step_parts.PARTS) if "_" in name)
)


def note(text, importance=Importance.USUAL):
    return NoteKind(text, importance)()


def shown(screen):
    return terminal.render(first_screen(screen)).splitlines()


def test_a_fix_has_its_outcome_and_each_edit_under_its_place_with_code_on_lines_of_its_own():
    assert terminal.render([Advice([FIX])]).splitlines() == [
        "  Do   Do this",
        "       saves 1; costs 2",
        "       at e.py:1: f",
        "       in the config, under c:",
        '           "a": 1,',
        '           "b": 2',
        "       in the script:",
        "           d()",
        "       g",
    ]


def test_code_is_never_wrapped():
    code = "call(" + "argument, " * 30 + ")"
    assert terminal.render([Advice([Instruction("do", (script(code),))])]).splitlines()[-1].strip() == code


@pytest.mark.parametrize("text", ["```", "x\n```\n<img src=y> @team", "`````"])
def test_text_from_a_capture_cannot_close_a_fence(text):
    fence, *inside, closing = markdown.render([Advice([Instruction("do", source=text)])]).splitlines()[2:]
    assert closing == fence
    assert not any(fence in line for line in inside)


def test_only_tracekits_own_commands_are_set_as_code_in_markdown():
    text = markdown.render([Headline("run `tracekit record`, not `<b>` or `tracekit a``tracekit b`", "info")])
    assert text == r"### run `tracekit record`, not \`\<b\>\` or \`tracekit a\`\`tracekit b\`"


def test_each_note_stands_where_its_importance_puts_it():
    notes = [note(importance.name, importance) for importance in reversed(Importance)]
    screen = Screen([Headline("verdict", "info"), Advice([Instruction("fix")])]).with_notes(notes)
    assert shown(screen) == [
        "verdict",
        "  Caution: DECISIVE",
        "",
        "  Do   Fix",
        "       TO_DO",
        "",
        "Note: USUAL",
        "More: --all shows 1 more note.",
    ]
    assert terminal.render(screen.everything()).endswith("Note: USUAL\nNote: ROUTINE")


def test_the_note_that_could_overturn_the_answer_is_shown_though_it_comes_last():
    lost = NoteKind("a rank is missing", hides_evidence=True)()
    quoted = NoteKind("B: {note}")(note=lost)
    lines = shown(Screen([Headline("verdict", "info")]).with_notes([*(note(f"{n}") for n in range(10)), quoted]))
    assert lines[1:] == ["  Caution: B: a rank is missing", "", "Note: 0", "Note: 1", "More: --all shows 8 more notes."]


counts = st.integers(0, 60)


@settings(derandomize=True, deadline=None)
@given(evidence=counts, doubts=counts, rows=counts, fixes=counts, also=counts, notes=counts)
def test_any_screen_fits_with_its_verdict_and_best_fix_and_says_if_more_is_hidden(
    evidence, doubts, rows, fixes, also, notes
):
    headline = Headline("verdict", "error", ["why"] * evidence, doubts=["unless"] * doubts)
    answer = [headline, Table([Row("row", ["1"])] * rows), Advice([FIX] * fixes)]
    screen = Screen(answer, notes=["note"] * notes, also=["also"] * also)
    lines = shown(screen)
    assert len(lines) <= 40
    assert sum(line.startswith("Note") for line in lines) <= 3
    assert (lines[0], "           d()" in lines, "  Caution: unless" in lines) == ("verdict", fixes > 0, doubts > 0)
    is_whole = [line for line in lines if line and not line.startswith(("Also", "More"))] == [
        line for line in terminal.render(screen.everything()).splitlines() if line
    ]
    assert any("--all" in line for line in lines) != is_whole


@pytest.mark.parametrize(
    ("case", "opening"),
    [
        ("oom-buckets", "Out of memory"),
        ("time-zero2-offload", "The GPU waits for the optimizer"),
        ("time-loader", "The step waits for its batch"),
        ("time-zero2", "Peak of"),
        ("steps-alone", "A step takes"),
    ],
)
def test_a_run_opens_with_its_failure_else_its_loss_of_time_else_its_peak(cli, case, opening):
    short, whole = (cli("analyze", FIXTURES / case, *option).stdout.splitlines() for option in ((), ["--all"]))
    assert short[0] == whole[0]
    assert short[0].startswith(opening)
    assert len(short) <= 40
    assert IDENTIFIERS.findall("\n".join(whole)) == []


@pytest.mark.parametrize(
    "command",
    [
        ("analyze", FIXTURES / "oom-buckets"),
        ("diff", FIXTURES / "time-zero2", FIXTURES / "time-zero2-offload"),
    ],
)
def test_the_screen_markdown_and_json_give_the_same_edits(cli, command):
    fix = json.loads(cli(*command, "--json").stdout)["findings"][0]["fixes"][0]
    (code,) = codes(fix)["config"]
    assert fix["gain"]
    for option in ((), ["--markdown"]):
        text = cli(*command, *option).stdout
        assert code in map(str.strip, text.splitlines())
        assert fix["gain"] in text


@pytest.mark.slow
def test_tune_says_where_each_change_goes(cli):
    settings = ("checkpointing=true", "reduce_bucket_size=1e7", "expandable_segments=true")
    command = ("tune", FIXTURES / "zero2-llama-530m", "--capacity=80GiB", *(f"--set={one}" for one in settings))
    edits = codes(json.loads(cli(*command, "--json").stdout)["candidates"][0]["fix"])
    assert '"reduce_bucket_size": 1e7' in edits["config"]
    assert edits["environment"] == ["export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"]
    assert any("checkpoint" in code for code in edits["script"])
    lines = {line.strip().removesuffix(",") for line in cli(*command).stdout.splitlines()}
    assert {code for own in edits.values() for code in own} <= lines


def test_a_failure_says_nothing_of_the_speed_of_the_steps_before_it(cli, tmp_path):
    queued(small_kernels).save(tmp_path)
    assert "waits for the host" in cli("analyze", tmp_path).stdout
    oom_log(tmp_path)
    screen = cli("analyze", tmp_path).stdout
    assert screen.startswith("Out of memory")
    assert re.findall("waits for the host|step takes|not identified", screen) == []


@pytest.mark.parametrize(
    ("function", "subject"), [("ForCausalLMLoss", "the logits and"), (None, "one tensor of 1.00 GiB is")]
)
def test_the_peaks_large_tensors_are_called_logits_only_if_the_loss_makes_their_like(tmp_path, function, subject):
    snapshot = Snapshot()
    snapshot.alloc(MIB, BUILD)
    in_loss = stack(f"~/transformers/loss/loss_utils.py:{function}") if function else []
    snapshot.alloc(GIB, in_loss + FORWARD)
    assert subject in findings(snapshot.analyze(tmp_path))["peak-memory"]["title"]


@pytest.mark.parametrize(("capacity", "is_first"), [(80 * GIB, True), (14 * GIB, False)])
def test_an_offloaded_optimizer_is_first_sent_back_to_the_gpu_only_where_that_has_room(capacity, is_first):
    device = replace(tracekit.analyze(FIXTURES / "time-zero2-offload")._run.devices[0], capacity=capacity)
    first, *_ = cpu_optimizer.CHECK.on_device(device).fixes
    assert (first.kind == for_speed.OPTIMIZER_ON_GPU) == is_first


def test_a_fix_drops_its_doubt_on_room_only_where_the_first_run_settles_it():
    on_gpu, offloaded = (tracekit.analyze(FIXTURES / name) for name in ("time-zero2", "time-zero2-offload"))
    alone, compared = (findings(one)["cpu-optimizer"]["fix"] for one in (offloaded, tracekit.diff(on_gpu, offloaded)))
    assert ("if its state fits" in alone, "if its state fits" in compared) == (True, False)
