"""An output replaces only a file of its own kind, and is no more open than what it came from."""

import io
import json
import shutil
import stat

import hjson
import polars as pl
import pytest
from matplotlib.figure import Figure

from tests.builders import FIXTURES
from tests.changes.test_diff import trained
from tracekit import TracekitError
from tracekit.record.graph_profile import GraphProfile

RUN = FIXTURES / "zero2-ranks"
CAPTURE = RUN / "rank0.snapshot.pickle.gz"
CONFIG = """\
{
  // The cluster's own settings.
  train_micro_batch_size_per_gpu: 4
  bf16: {enabled: true}
  zero_optimization: {
    stage: 2  # Stage 1 ran out of memory.
    reduce_bucket_size: 5e8
  }
}
"""
WRITERS = {
    "table.csv": ("export", "--table", "ranks", "-o"),
    "table.parquet": ("export", "--table", "ranks", "-o"),
    "perfetto.json": ("export", "--perfetto", "-o"),
    "perfetto.json.gz": ("export", "--perfetto", "-o"),
    "page.html": ("analyze", "--html"),
    "plot.png": ("analyze", "--plot"),
    "plot.svg": ("analyze", "--plot"),
}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_an_output_replaces_its_own_kind_and_nothing_else(tmp_path, cli, name):
    command, *options = WRITERS[name]
    capture, output = trained().save(tmp_path), tmp_path / name
    pl.DataFrame({"text": ["a dataset"]}).write_parquet(tmp_path / "dataset")
    others = [b"import torch\n", b"text,label\na,1\n", b"<html>My notes</html>", b'{"traceEvents": [{"ph": "X"}]}']
    for suffix in ("png", "svg"):
        Figure().savefig(picture := io.BytesIO(), format=suffix)
        others.append(picture.getvalue())
    for content in (*others, CAPTURE.read_bytes(), (tmp_path / "dataset").read_bytes()):
        output.write_bytes(content)
        done = cli(command, capture, *options, output)
        assert (done.exit_code, "is not replaced" in done.stderr, output.read_bytes()) == (2, True, content)
    output.write_bytes(b"")  # mktemp leaves such a file.
    output.chmod(0o640)
    assert [cli(command, capture, *options, output).exit_code for _ in range(2)] == [0, 0]
    assert output.stat().st_size > 0
    assert mode(output) == 0o640


@pytest.mark.slow
def test_a_config_replaces_only_a_config(tmp_path, cli):
    def write(target):
        return cli("whatif", CAPTURE, RUN / "ds_config.json", "--set", "zero_stage=3", "--write-config", target)

    (script := tmp_path / "train.py").write_text('config = {"zero_optimization": {"stage": 2}}\n')
    (arguments := tmp_path / "args.yaml").write_text("train_micro_batch_size_per_gpu: 4\nlayers: 12\nhidden: 768\n")
    for other in (script, arguments, shutil.copy(CAPTURE, tmp_path / "rank1.pickle.gz")):
        before = other.read_bytes()
        assert (write(other).exit_code, other.read_bytes()) == (2, before)
    (older := tmp_path / "older.json").write_text(CONFIG)
    assert write(older).exit_code == 0
    assert json.loads(older.read_text())["zero_optimization"]["stage"] == 3


@pytest.mark.parametrize("permissions", [0o600, 0o664])
def test_a_written_config_keeps_the_originals_comments_and_permissions(tmp_path, cli, permissions):
    (own := tmp_path / "own.hjson").write_text(CONFIG)
    own.chmod(permissions)
    written = tmp_path / "new.hjson"
    assert cli("whatif", CAPTURE, own, "--set", "reduce_bucket_size=1e6", "--write-config", written).exit_code == 0
    assert written.read_text() == CONFIG.replace("5e8", "1000000")
    assert hjson.loads(written.read_text())["zero_optimization"]["reduce_bucket_size"] == 10**6
    assert mode(written) == permissions


@pytest.mark.slow
def test_a_config_out_of_an_archive_is_written_for_its_owner_alone(tmp_path, cli):
    archive, written = shutil.make_archive(tmp_path / "run", "tar", RUN), tmp_path / "out/new.json"
    written.parent.mkdir()
    assert cli("whatif", archive, "--jobs=1", "--set", "zero_stage=3", "--write-config", written).exit_code == 0
    assert mode(written) == 0o600


def test_a_graph_profile_replaces_only_another(tmp_path):
    profile, path = GraphProfile("cpu", (), 0), tmp_path / "graph.json"
    for _ in range(2):
        profile.save(path)
    path.write_text(CONFIG)
    with pytest.raises(TracekitError, match="is not replaced"):
        profile.save(path)
    assert path.read_text() == CONFIG
