"""The generated pages, the library's page and the example notebook match the product."""

import os
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import nbformat
import polars as pl
import pytest

import tracekit
from tests.builders import FIXTURES
from tracekit.report.catalogue import manual
from tracekit.report.export import json_schema
from tracekit.report.export.run_tables import TABLES

ROOT = Path(__file__).parents[2]


def test_the_findings_pages_are_current():
    pages = {page.name: page.read_text() for page in (ROOT / "docs/findings").iterdir()}
    assert pages == manual(), "run `make docs`"


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], (page, anchor)


@pytest.fixture(scope="module")
def analysis():
    return tracekit.analyze(FIXTURES / "mlp-plain")


def test_the_librarys_pages_name_every_member_and_column(analysis):
    page = (ROOT / "docs/library.md").read_text() + (ROOT / "docs/tables.md").read_text()
    change = tracekit.diff(analysis, analysis)
    members = [name for kind in (tracekit.Analysis, tracekit.Diff) for name in vars(kind) if not name.startswith("_")]
    frames = [getattr(analysis, name) for name in TABLES]
    frames += [change.categories, change.sites, change.parts, change.operators]
    names = {*members, *(column for frame in frames for column in frame.columns)}
    assert {name for name in names if f"`{name}`" not in page and f"`{name}(" not in page} == set()


def test_the_docs_name_every_key_that_a_command_prints():
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("json.md", "tables.md"))
    structs = [value for value in vars(json_schema).values() if isinstance(value, msgspec.StructMeta)]
    structs.remove(json_schema.Holders)  # Only the library gives this one.
    keys = {key for struct in structs for key in struct.__struct_fields__}
    assert "peak_bytes" in keys
    assert {key for key in keys if f"`{key}`" not in pages} == set()


@pytest.mark.slow
@pytest.mark.parametrize("table", TABLES)
def test_every_table_can_be_exported(tmp_path, cli, analysis, table):
    assert cli("export", FIXTURES / "mlp-plain", "--table", table, "-o", tmp_path / "t.parquet").exit_code == 0
    assert pl.read_parquet(tmp_path / "t.parquet").equals(getattr(analysis, table))


@pytest.mark.slow
def test_the_notebook_goes_from_the_error_to_its_fix(tmp_path):
    # In a process of its own, since a kernel's client needs the event loop that the browser tests also want.
    code = (
        "import nbclient, nbformat, sys; book = nbformat.read('oom_to_fix.ipynb', 4);"
        "nbclient.execute(book, timeout=300); nbformat.write(book, sys.argv[1])"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JUPYTER_DATA_DIR": str(tmp_path), "IPYTHONDIR": str(tmp_path)}
    environment.pop("MPLBACKEND", None)
    subprocess.run([sys.executable, "-c", code, tmp_path / "ran"], cwd=ROOT / "examples", env=environment, check=True)
    outputs = [output for cell in nbformat.read(tmp_path / "ran", 4).cells for output in cell.get("outputs", ())]
    shown = [output.get("data", {}) for output in outputs]
    pages = "".join(data.get("text/html", "") for data in shown)
    assert pages.index("communication buffers fill the GPU") < pages.index("no longer ends in an out-of-memory error")
    assert sum("image/png" in data for data in shown) == 4


EXCERPTS = [
    (page.name, command, shown)
    for page in sorted((ROOT / "docs").glob("*.md"))
    for command, shown in re.findall(r"(?s)```\w*\n\$ tracekit ([^\n]*fixtures/[^\n]*)\n(.*?)```", page.read_text())
]


@pytest.mark.slow
@pytest.mark.parametrize(("page", "command", "shown"), EXCERPTS, ids=[command for _, command, _ in EXCERPTS])
def test_each_excerpt_of_a_screen_is_what_its_command_prints(cli, monkeypatch, page, command, shown):
    monkeypatch.chdir(ROOT)
    printed = cli(*command.split()).stdout.splitlines()
    assert [line for line in shown.splitlines() if line != "..." and line not in printed] == [], page
