import csv
import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import polars as pl
import pytest

import tracekit
from tests.builders import FIXTURES, FORWARD, Snapshot, oom_log, stack
from tracekit.findings import catalogue
from tracekit.report.export.json_text import to_json

ROOT = Path(__file__).parents[2]
CAPTURE = FIXTURES / "mlp-plain/rank0.snapshot.pickle.gz"


def on_terminal(code, **environment):
    """What a Python program writes when both of its outputs are a terminal."""
    ours, theirs = pty.openpty()
    inherited = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    options = {"stdout": theirs, "stderr": theirs, "env": inherited | {"TERM": "xterm"} | environment}
    with subprocess.Popen([sys.executable, "-c", code], **options), os.fdopen(ours, "rb", buffering=0) as screen:
        os.close(theirs)
        output = b""
        with suppress(OSError):
            while chunk := screen.read(4096):
                output += chunk
    return output.decode()


@pytest.mark.slow
def test_the_readme_shows_the_demos_real_output(cli):
    shown = re.search(r"\$ tracekit demo\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert shown.startswith("Out of memory")
    assert cli("demo").stdout.startswith(shown)


def test_json_is_the_librarys_dict_and_nothing_else(cli):
    result = cli("analyze", CAPTURE, "--json")
    assert (result.exit_code, result.stderr) == (0, "")
    assert json.loads(result.stdout) == tracekit.analyze(CAPTURE).to_dict()


def test_version(cli):
    assert cli("--version").stdout == f"tracekit {tracekit.__version__}\n"


@pytest.mark.slow
def test_colour_only_on_a_terminal_and_without_no_color(cli):
    demo = "from tracekit.cli import main; main(['demo'])"
    assert "\x1b[31m" in on_terminal(demo)
    assert not re.search(r"\x1b\[\d+m", on_terminal(demo, NO_COLOR="1"))
    assert "\x1b" not in cli("demo").output


@pytest.mark.slow
@pytest.mark.parametrize(("quiet_seconds", "shown"), [(0, True), (1e9, False)])
def test_a_terminal_gets_a_progress_bar_for_long_reads(quiet_seconds, shown):
    code = f"from tracekit import cli; cli.progress.QUIET_SECONDS = {quiet_seconds}; cli.main(['demo'])"
    screen = on_terminal(code)
    assert "Out of memory" in screen
    assert ("Reading" in screen) == shown
    assert "\x1b[?25l" not in screen  # A process that is killed would leave the cursor hidden.


@pytest.mark.slow
def test_a_log_is_analysed_without_the_libraries_for_pages_and_bars(tmp_path):
    oom_log(tmp_path)
    code = (
        f"import sys; from tracekit.cli import main; main(['analyze', {str(tmp_path)!r}], standalone_mode=False);"
        "print({'jinja2', 'rich'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.endswith("\nset()\n")


@pytest.mark.parametrize("name", ["plain", "caf\xe9 \u8bad\u7ec3 \U0001f680", "\x1b\x9b\u202e", "\x7f", "\udcff"])
def test_json_is_printable_ascii_and_keeps_every_name(name):
    document = {name: [name, 1 << 70, 1e-7, None, {}]}
    text = to_json(document)
    assert re.fullmatch(r"[ -~\n]+", text)
    assert json.loads(text) == document


@pytest.mark.slow
def test_analysis_imports_neither_torch_nor_pyarrow():
    code = f"import sys, tracekit; tracekit.analyze({str(CAPTURE)!r}); print({{'torch', 'pyarrow'}} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_a_csv_export_round_trips(tmp_path, cli):
    path = tmp_path / "table.csv"
    assert cli("export", CAPTURE, "--table", "allocations", "-o", path).exit_code == 0
    expected = tracekit.analyze(CAPTURE).allocations
    assert pl.read_csv(path, schema=expected.schema).equals(expected)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("output", "cause"),
    [("t.xlsx", ".csv or .parquet"), ("no/t.csv", "does not exist"), ("in.csv", "is not replaced")],
)
def test_export_refuses_a_bad_destination_and_never_touches_an_input(tmp_path, cli, output, cause):
    (tmp_path / "in.csv").write_bytes(CAPTURE.read_bytes())
    result = cli("export", tmp_path, "--table", "allocations", "-o", tmp_path / output)
    assert result.exit_code == 2
    assert cause in result.stderr
    assert (tmp_path / "in.csv").read_bytes() == CAPTURE.read_bytes()


def test_names_from_a_capture_stay_text(tmp_path, cli):
    snapshot = Snapshot()
    snapshot.alloc(512, stack("/job/=cmd()\x1b[2J.py:forward") + FORWARD)
    path = snapshot.save(tmp_path)
    assert r"=cmd()\x1b[2J.py" in cli("analyze", path).stdout
    cli("export", path, "--table", "allocations", "-o", tmp_path / "t.csv")
    (row,) = csv.DictReader((tmp_path / "t.csv").read_text().splitlines())
    assert row["site"].startswith("'=cmd")


@pytest.mark.slow
def test_explain_covers_findings_categories_and_the_rules_of_a_table(cli):
    listing = cli("explain").stdout
    for code, check in catalogue().items():
        assert code in listing
        assert check.explanation in cli("explain", code).stdout
    for category, rule in (
        tracekit.analyze(FIXTURES / "mlp-plain/rank0.trace.json.gz")
        .allocations.select("category", "rule")
        .unique()
        .rows()
    ):
        assert cli("explain", category).stdout.startswith(category)
        assert cli("explain", rule).stdout.startswith(rule)


def test_explain_suggests_the_nearest_name(cli):
    result = cli("explain", "memory-growht")
    assert result.exit_code == 2
    assert "Did you mean memory-growth?" in result.stderr


def test_the_public_names():
    assert all(getattr(tracekit, name) for name in tracekit.__all__)
    assert dir(tracekit) == sorted(tracekit.__all__)
