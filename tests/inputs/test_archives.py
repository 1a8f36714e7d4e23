"""Archives and standard input: the folder's answer, nothing written elsewhere, and nothing left behind."""

import gc
import gzip
import io
import json
import shutil
import sys
import tarfile
import tempfile
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracekit
from tests.builders import BUILD, MIB, Snapshot, first_device, notes, oom_log
from tracekit.parsers.archives import unpack
from tracekit.parsers.bounds import Bounds


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def run(tmp_path):
    (folder := tmp_path / "run").mkdir()
    for rank in range(2):
        snapshot = Snapshot()
        snapshot.alloc(10 * MIB, BUILD)
        snapshot.train_step((100 + rank) * MIB)
        snapshot.save(folder, f"rank{rank}.pickle")
    return folder


def pack(run, kind="gztar"):
    return shutil.make_archive(run.parent / "sent", kind, run.parent, run.name)


def tar_of(path, members, mode="w"):
    """Each member is a name with its bytes, or with a type and the target of a link."""
    with tarfile.open(path, mode) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
            else:
                info.type, info.linkname = content
                archive.addfile(info)
    return path


def analyze(*paths):
    return tracekit.analyze(*paths, jobs=1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tar", "gztar", "bztar", "xztar", "zip"])
def test_an_archive_gives_its_folders_answer_and_tables_while_the_result_lives(run, kind, temporary):
    packed, plain = analyze(pack(run, kind)), analyze(run)
    gc.collect()
    assert packed.to_dict() == plain.to_dict()
    assert packed.allocations.equals(plain.allocations)
    del packed
    gc.collect()
    assert list(temporary.iterdir()) == []


def test_a_zip_archive_from_windows_or_macos(run, tmp_path):
    with zipfile.ZipFile(tmp_path / "sent", "w") as archive:
        archive.writestr("__MACOSX/run/._rank0.pickle", b"\0\5\x16\7")
        for path in run.iterdir():
            archive.writestr(f"run\\{path.name}", path.read_bytes())
    assert analyze(tmp_path / "sent").to_dict() == analyze(run).to_dict()


def test_an_archive_that_was_packed_from_the_folder_beside_it(run, tmp_path):
    members = [(f"../run/{path.name}", path.read_bytes()) for path in run.iterdir()]
    assert analyze(tar_of(tmp_path / "t", members)).to_dict() == analyze(run).to_dict()


def test_a_tar_archive_that_opens_like_utf16(run, tmp_path):
    archive = tar_of(tmp_path / "t", [("a", (run / "rank0.pickle").read_bytes())])
    assert first_device(analyze(archive))["peak"] == first_device(analyze(run / "rank0.pickle"))["peak"]


def test_messages_name_the_archive_and_the_member(run, cli, temporary, tmp_path):
    (run / "rank1.pickle").write_bytes(b"\x80\x04")
    archive = pack(run)
    assert f"Left out {archive}/run/rank1.pickle:" in notes(analyze(archive))
    for arguments in (
        ("analyze", f"{archive}/run/rank1.pickle"),
        ("analyze", f"{archive}/absent"),
        ("diff", archive, archive, "--fail-on", "regression"),
    ):
        result = cli(*arguments, "--jobs", 1)
        assert result.exit_code == 2
        assert result.stderr.startswith(f"tracekit: {archive}/")
    assert list(temporary.iterdir()) == []


def test_two_runs_in_one_archive_are_named_and_can_be_compared(run, tmp_path):
    members = [(f"{side}/s", (run / f"rank{rank}.pickle").read_bytes()) for rank, side in enumerate("ab")]
    archive = tar_of(tmp_path / "runs.tar", members)
    with pytest.raises(tracekit.TracekitError, match=r"such as \S+runs.tar/a, \S+runs.tar/b"):
        analyze(archive)
    found = tracekit.diff(archive / "a", archive / "b").to_dict()["memory"]
    assert found == tracekit.diff(run / "rank0.pickle", run / "rank1.pickle").to_dict()["memory"]


def test_an_archive_is_never_written_over(run, cli, tmp_path):
    archive = shutil.move(pack(run), tmp_path / "sent.gz")
    before = archive.read_bytes()
    assert cli("export", archive / "run", "--perfetto", "-o", archive, "--jobs", 1).exit_code == 2
    assert archive.read_bytes() == before


NAMES = st.lists(st.sampled_from(["..", "..", "a", "b", ".", "", "\\.."]), min_size=1, max_size=3).map("/".join)
LINKS = st.tuples(st.sampled_from([tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE]), NAMES)


@given(st.lists(st.tuples(NAMES, st.just(b"new") | LINKS), min_size=1, max_size=5))
def test_nothing_but_plain_files_is_written_and_only_in_the_destination(tmp_path_factory, members):
    top = tmp_path_factory.mktemp("top")
    (destination := top / "x/y/z").mkdir(parents=True)
    (top / "x/y/a").write_bytes(b"old")
    # Any name that begins with a slash is aimed at this test's own folder.
    members = [(f"{top}{name}" if name.startswith("/") else name, content) for name, content in members]
    archive = tar_of(top / "t.tar", members)
    before = set(top.rglob("*"))
    try:
        unpack(archive, destination, Bounds())
    except tracekit.TracekitError as error:
        assert error.path == str(archive)
    for path in set(top.rglob("*")) - before:
        assert destination in path.parents
        assert not path.is_symlink()
        assert path.is_dir() or path.read_bytes() in (b"", b"new")
    assert (top / "x/y/a").read_bytes() == b"old"


def test_links_lead_to_members_and_nowhere_else(run, tmp_path):
    members = [
        ("kept/snapshot", (run / "rank0.pickle").read_bytes()),
        ("run/rank0.pickle", (tarfile.SYMTYPE, "../kept/snapshot")),
        ("run/rank1.pickle", (tarfile.LNKTYPE, "kept/snapshot")),
        ("run/rank2.pickle", (tarfile.SYMTYPE, str(run / "rank1.pickle"))),
    ]
    analysis = analyze(tar_of(tmp_path / "t.tar", members) / "run")
    assert sorted(analysis.ranks["rank"]) == [0, 1]
    assert "t.tar/run/rank2.pickle: it is a link" in notes(analysis)


def test_a_tar_archive_cut_anywhere_says_so(run, tmp_path):
    first = (run / "rank0.pickle").read_bytes()
    whole = tar_of(tmp_path / "t", [("rank0.pickle", first), ("rank1.pickle", first)]).read_bytes()
    second = whole.index(b"rank1.pickle")
    for end in (second, second + 100, second + 600):
        (tmp_path / "t").write_bytes(whole[:end])
        analysis = analyze(tmp_path / "t")
        assert list(analysis.ranks["rank"]) == [0]
        assert "is truncated or damaged" in notes(analysis)


def test_a_log_in_a_tar_archive_is_read_up_to_the_cut(tmp_path):
    text = b"step\n" * 6000 + oom_log(tmp_path).read_bytes()
    whole = tar_of(tmp_path / "t", [("job.log", text + b"exiting\n" * 6000)]).read_bytes()
    (tmp_path / "t").write_bytes(whole[: whole.index(text) + len(text)])
    assert first_device(analyze(tmp_path / "t"))["oom"]["request_bytes"] == 1024 * MIB


def test_a_corrupt_zip_member_costs_only_its_rank(run, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "z", "w") as archive:
        archive.write(run / "rank0.pickle", "rank0.pickle")
        archive.writestr("rank1.pickle", b"as it was")
    path.write_bytes(path.read_bytes().replace(b"as it was", b"as it is!"))
    assert "z/rank1.pickle: its data in the archive is corrupt" in notes(analyze(path))


@pytest.mark.parametrize("kind", ["gztar", "zip"])
@pytest.mark.parametrize(("variable", "value"), [("TRACEKIT_MAX_SIZE", "1MiB"), ("TRACEKIT_MAX_ENTRIES", "3")])
def test_an_archive_past_a_limit_is_refused(run, kind, variable, value, monkeypatch, temporary):
    for name in "ab":
        (run / name).write_bytes(bytes(600_000))
    monkeypatch.setenv(variable, value)
    with pytest.raises(tracekit.TracekitError, match=rf"sent\.[a-z.]+: .*{variable}"):
        analyze(pack(run, kind))
    assert list(temporary.iterdir()) == []


def test_an_endless_header_is_refused(tmp_path):
    with pytest.raises(tracekit.TracekitError, match="a header is longer"):
        analyze(tar_of(tmp_path / "t", [("a", b""), ("n" * 3 * MIB, b"")], "w:gz"))


def pipe(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_standard_input_takes_a_log_or_an_archive(run, monkeypatch, tmp_path):
    oom_log(tmp_path)
    pipe(monkeypatch, gzip.compress((tmp_path / "job.log").read_bytes()))
    assert first_device(analyze("-"))["oom"]["request_bytes"] == 1024 * MIB
    pipe(monkeypatch, (tmp_path / pack(run, "zip")).read_bytes())
    assert json.dumps(analyze("-").to_dict()) == json.dumps(analyze(run).to_dict())


def test_standard_input_is_refused_by_that_name(monkeypatch):
    monkeypatch.setenv("TRACEKIT_MAX_SIZE", "1KiB")
    for data, cause in ((b"", "the file is empty"), (b"y\n" * 600, "it holds more than")):
        pipe(monkeypatch, data)
        with pytest.raises(tracekit.TracekitError, match=f"^standard input: {cause}"):
            analyze("-")
    with pytest.raises(tracekit.TracekitError, match="only one of the two"):
        tracekit.diff("-", "-")
