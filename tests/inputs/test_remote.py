"""URLs are read as local paths are. Every server here is the test's own, on loopback, and nothing else is reached."""

import asyncio
import io
import json
import os
import socket
import sys
import tarfile
import tempfile
import time
from base64 import b64encode
from importlib.util import find_spec
from pathlib import Path

import polars as pl
import pytest

import tracekit
from tests.builders import FIXTURES, MIB, notes, oom_log
from tests.changes.test_diff import trained
from tests.cli.test_cli import on_terminal
from tests.server import self_signed, serving

pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ("requests", "gcsfs", "s3fs"))), reason="the extras https, gs and s3 are not installed"
)
every_scheme = pytest.mark.parametrize("scheme", ["http", "s3", "gs"])
USER_AND_SECRET = f"Basic {b64encode(b'user:secret').decode()}"


@pytest.fixture
def secure(monkeypatch, tmp_path_factory):
    """A server of another origin, which speaks https with a certificate that the test trusts."""
    certificate = self_signed(tmp_path_factory.mktemp("tls") / "server.pem")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    with serving(certificate) as other:
        yield other


@pytest.fixture
def elsewhere():
    """A second server, which links and redirects point to, and which must never be asked."""
    with serving() as other:
        yield other
        assert other.requests == []


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path, elsewhere, secure):
    """The server, with dummy credentials for it, no proxy, and no lookup of a cloud machine's metadata."""
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith(("AWS_", "GOOGLE_", "GCE_", "GCSFS_", "FSSPEC_")):
            monkeypatch.delenv(name)
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    with serving() as ours:
        settings = {
            "NO_PROXY": "*",
            "NETRC": os.devnull,
            "AWS_ENDPOINT_URL": ours.address,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "STORAGE_EMULATOR_HOST": ours.address,
            "NO_GCE_CHECK": "true",
            "GCSFS_NO_TELEMETRY": "true",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        strays = confine(monkeypatch, {ours.server_address, elsewhere.server_address, secure.server_address})
        import fsspec.config

        for protocol in list(fsspec.config.conf):  # A developer's own settings may name an endpoint.
            monkeypatch.delitem(fsspec.config.conf, protocol)
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
        yield ours
    assert strays == []


def confine(monkeypatch, allowed):
    """Stops a connection or a name lookup that is for no server of the test, before it is made, and lists it."""
    strays, connect, look_up = [], socket.socket.connect, socket.getaddrinfo

    def check(address):
        if address not in allowed:
            strays.append(address)
            raise OSError(f"{address} is no server of this test")

    def checked_connect(self, address):
        check(address)
        return connect(self, address)

    def checked_look_up(host, port, *more, **options):
        check((host, port))
        return look_up(host, port, *more, **options)

    monkeypatch.setattr(socket.socket, "connect", checked_connect)
    monkeypatch.setattr(socket, "getaddrinfo", checked_look_up)
    return strays


@pytest.fixture
def quick_retries(monkeypatch):
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda *_: sleep(0))
    monkeypatch.setattr(time, "sleep", lambda _: None)


@pytest.fixture
def run(tmp_path, server):
    """Two ranks, of which the second is in a folder of its own. The server has them under "run"."""
    (folder := tmp_path / "run" / "rank1").mkdir(parents=True)
    trained().save(folder.parent, "rank0 [a+b] 100%.pickle")
    trained(kept=500).save(folder)
    server.put("run", folder.parent)
    return folder.parent


def refusal(cli, *arguments):
    done = cli(*arguments)
    assert (done.exit_code, done.stdout, len(done.stderr.splitlines())) == (2, "", 1), done.output
    assert list(Path(tempfile.gettempdir()).iterdir()) == []
    return done.stderr


@every_scheme
@pytest.mark.parametrize("key", ["run", "run/", "run/rank1/snapshot.pickle"])
@pytest.mark.slow
def test_a_url_gives_what_the_same_path_does(server, run, scheme, key):
    remote, local = (tracekit.analyze(given, jobs=1) for given in (server.url(scheme, key), run.parent / key))
    assert remote.to_dict() == local.to_dict()
    assert remote.allocations.equals(local.allocations)


@pytest.mark.slow
@every_scheme
def test_an_archive_is_unpacked(server, run, scheme):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.add(run, "run")
    server.files["run.tgz"] = packed.getvalue()
    assert tracekit.analyze(server.url(scheme, "run.tgz"), jobs=1).ranks["rank"].sort().to_list() == [0, 1]


@every_scheme
def test_a_file_of_several_pieces_arrives_whole(server, tmp_path, scheme):
    server.files["job.log"] = (b"." * 1023 + b"\n") * 3 * 1024 + oom_log(tmp_path).read_bytes()
    assert tracekit.analyze(server.url(scheme, "job.log")).to_dict()["devices"][0]["oom"]["request_bytes"] == 1 << 30


@pytest.mark.slow
def test_every_command_takes_a_url(cli, server, tmp_path):
    local, url = FIXTURES / "mlp-offload-all", server.url("s3", "run")
    server.put("run", local)
    for words in (["analyze"], ["whatif", "--set", "reduce_bucket_size=5e6"], ["diff", local]):
        assert json.loads(cli(*words, url, "--json").stdout) == json.loads(cli(*words, local, "--json").stdout)
    (table := tmp_path / "table.csv").touch()
    assert cli("export", url, "--table", "ranks", "-o", table).exit_code == 0
    assert pl.read_csv(table).height == 1
    assert not tracekit.diff(url, server.url("gs", "run")).regression


@pytest.mark.slow
@every_scheme
def test_only_the_runs_own_files_and_a_checkpoints_head_are_fetched(server, run, scheme):
    weights = (8).to_bytes(8, "little") + b'{"__metadata__":{},"w":{"dtype":"F32"}}' + bytes(40 * MIB)
    server.files |= {"run/model.safetensors": weights, "run/.secret": b"x", "run/old/a": b"x", "run-2/a": b"x"}
    assert "model.safetensors" in notes(tracekit.analyze(server.url(scheme, "run"), jobs=1))
    assert [path for path in server.requests if any(word in path for word in ("secret", "old", "run-2"))] == []
    assert server.sent < 2 * MIB


@every_scheme
def test_a_folder_of_runs_names_them(cli, server, run, scheme):
    server.put("all/monday", run)
    assert f"such as {server.url(scheme, 'all/monday')}" in refusal(cli, "analyze", server.url(scheme, "all/"))


@pytest.mark.slow
@every_scheme
def test_a_damaged_rank_is_named_by_its_url_and_passes_no_gate(cli, server, run, scheme):
    server.files["run/rank1/snapshot.pickle"] = server.files["run/rank1/snapshot.pickle"][:-20]
    message = refusal(cli, "analyze", server.url(scheme, "run"), "--jobs=1", "--fail-on=peak=1GiB")
    assert f"{server.url(scheme, 'run/rank1/snapshot.pickle')}: a gate needs every rank" in message


@pytest.mark.slow
@every_scheme
def test_a_failure_in_the_folder_of_logs_trips_a_gate(cli, server, run, scheme):
    server.files["run/logs/node0/stderr.log"] = b"srun: error: node0: task 1: Out Of Memory\n"
    assert cli("analyze", server.url(scheme, "run"), "--jobs=1", "--fail-on=host-oom-kill").exit_code == 1


@pytest.mark.slow
@every_scheme
def test_a_second_look_sees_new_files(server, run, scheme):
    later = server.files.pop("run/rank1/snapshot.pickle")
    assert tracekit.analyze(server.url(scheme, "run")).ranks.height == 1
    server.files["run/rank1.pickle"] = later
    assert tracekit.analyze(server.url(scheme, "run"), jobs=1).ranks.height == 2


@pytest.mark.slow
@every_scheme
@pytest.mark.parametrize("key", ["ru", "nothing/"])
def test_a_missing_object(cli, server, run, scheme, key):
    url = server.url(scheme, key)
    assert f"{url.rstrip('/')}: there is no such file or folder" in refusal(cli, "analyze", url)


@every_scheme
def test_a_refusal_of_access(cli, server, run, scheme):
    server.forbidden.add("run")
    assert "access was refused" in refusal(cli, "analyze", server.url(scheme, "run"))


def test_missing_credentials(cli, server, run, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "FSSPEC_S3_ANON=true" in refusal(cli, "analyze", server.url("s3", "run"))


@pytest.mark.slow
@every_scheme
@pytest.mark.parametrize("states_lengths", [True, False])
def test_a_dropped_connection_is_never_read_as_a_short_file(cli, server, run, quick_retries, scheme, states_lengths):
    server.dropped.add("run/rank1/snapshot.pickle")
    server.states_lengths = states_lengths
    message = refusal(cli, "analyze", server.url(scheme, "run"))
    assert f"{server.url(scheme, 'run/rank1/snapshot.pickle')}: the download broke off" in message


def test_a_server_that_says_nothing(cli, server, monkeypatch):
    monkeypatch.setattr("tracekit.inputs.web.TIMEOUT_SECONDS", 0.05)
    server.shutdown()  # It still listens.
    assert "cannot be fetched" in refusal(cli, "analyze", server.url("http", "job.log"))


@pytest.mark.parametrize(
    ("scheme", "module", "extra"), [("http", "requests", "https"), ("s3", "s3fs", "s3"), ("gs", "gcsfs.core", "gs")]
)
def test_a_missing_extra(cli, server, monkeypatch, scheme, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "tracekit.inputs.web", raising=False)
    assert f"pip install 'torch-tracekit[{extra}]'" in refusal(cli, "analyze", server.url(scheme, "run"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "statuses"), [("http", [503, 429, 502, 500, 504]), ("s3", [503, 503]), ("gs", [503, 503])]
)
def test_a_busy_server_is_asked_again(server, run, quick_retries, scheme, statuses):
    server.setbacks = list(statuses)
    assert tracekit.analyze(server.url(scheme, "run"), jobs=1).ranks.height == 2
    assert server.setbacks == []


def test_a_server_that_stays_busy_is_given_up(cli, server, run, quick_retries):
    server.setbacks = [503] * 100
    assert "HTTP status 503" in refusal(cli, "analyze", server.url("http", "run"))
    assert len(server.requests) == 6


def test_a_url_that_is_signed_only_for_get(server, run):
    server.knows_head = False
    assert tracekit.analyze(server.url("http", "run"), jobs=1).ranks.height == 2


@pytest.mark.slow
@pytest.mark.parametrize("key", ["run/rank1/snapshot.pickle", "run", "run/"])
@pytest.mark.parametrize("netrc", [None, "machine 127.0.0.1", "default"])
def test_a_redirect_is_followed_and_credentials_stay_at_their_origin(
    server, secure, run, monkeypatch, tmp_path, key, netrc
):
    secure.put("run", run)
    server.redirects["latest"] = secure.url("http", key)
    url = server.url("http", "latest")
    if netrc:
        (tmp_path / "netrc").write_text(f"{netrc} login user password secret")
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    else:
        url = url.replace("://", "://user:secret@")
    remote, local = (tracekit.analyze(given, jobs=1) for given in (url, run.parent / key))
    assert remote.ranks["peak_bytes"].equals(local.ranks["peak_bytes"])
    assert (server.authorizations, secure.authorizations) == ({USER_AND_SECRET}, {None})


def test_credentials_follow_a_redirect_and_a_link_within_their_origin(server, run):
    server.redirects["latest"] = "/web/run/"
    assert tracekit.analyze(server.url("http", "latest").replace("://", "://user:secret@"), jobs=1).ranks.height == 2
    assert server.authorizations == {USER_AND_SECRET}


@pytest.mark.parametrize("moved", ["run", "run/", "run/rank1/snapshot.pickle"])
def test_https_never_leads_to_http(cli, secure, elsewhere, run, moved):
    secure.put("run", run)
    secure.redirects[moved] = f"{elsewhere.url('http', moved)}?signature=secret"
    message = refusal(cli, "analyze", secure.url("http", "run"))
    assert f"redirects from https to {elsewhere.url('http', moved)}, which is not encrypted" in message


def test_a_server_that_calls_itself_http_is_still_asked_over_https(secure, run):
    secure.put("run", run)
    secure.redirects["run"] = secure.url("http", "run/").replace("https:", "http:")
    assert tracekit.analyze(secure.url("http", "run"), jobs=1).ranks.height == 2


def test_a_certificate_that_is_not_trusted_is_refused(cli, secure, monkeypatch, tmp_path):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(self_signed(tmp_path / "another.pem")))
    assert "certificate verify failed" in refusal(cli, "analyze", secure.url("http", "run/rank0.snapshot.pickle.gz"))
    assert secure.requests == []


def test_redirects_in_a_circle(cli, server):
    server.redirects |= {"a": "/web/b", "b": "/web/a"}
    assert "redirects" in refusal(cli, "analyze", server.url("http", "a"))


def test_an_escaped_link_is_unescaped(server, run):
    server.files["run/rank2 q&a.pickle"] = server.files["run/rank1/snapshot.pickle"]
    assert tracekit.analyze(server.url("http", "run/"), jobs=1).ranks["rank"].sort().to_list() == [0, 1, 2]


def test_links_that_lead_out_of_the_folder_are_not_followed(server, elsewhere, run):
    server.files["private/job.log"] = b"x"
    outside = [elsewhere.address, elsewhere.address.removeprefix("http:"), "/web/private", "../private", "%2e%2e"]
    server.extra_links = [f"{start}/job.log" for start in outside] + ["..%2Fprivate%2Fjob.log", "mailto:a", "#top"]
    assert tracekit.analyze(server.url("http", "run/"), jobs=1).ranks.height == 2
    assert {path for path in server.requests if not path.startswith("/web/run/rank")} == {"/web/run/"}


def test_urls_inside_a_listing_a_log_or_a_config_are_not_opened(server, elsewhere, run):
    server.media_link = url = elsewhere.url("http", "rank2.pickle")
    config = {"zero_optimization": {"stage": 0, "offload_param": {"nvme_path": url}}}
    server.files |= {"run/job.log": url.encode(), "run/ds.json": json.dumps(config).encode()}
    assert tracekit.analyze(server.url("gs", "run"), jobs=1).ranks.height == 2


def test_a_signed_url_is_sent_as_written_and_shown_without_its_secrets(cli, server, run):
    plain, query = server.url("http", "run/rank1/snapshot.pickle"), "?key=a%2Fb%3D&signature=secret"
    signed = plain.replace("://", "://user:secret@") + query
    report = cli("analyze", signed, "--markdown").stdout
    assert ("snapshot.pickle" in report, "secret" in report) == (True, False)
    assert all(path.endswith(query) for path in server.requests)
    server.forbidden.add("run")
    assert refusal(cli, "analyze", signed).startswith(f"tracekit: {plain}: access was refused (HTTP status 403).")


@pytest.mark.parametrize(("variable", "value"), [("TRACEKIT_MAX_SIZE", "1KiB"), ("TRACEKIT_MAX_ENTRIES", "1")])
def test_limits_hold_for_a_download(cli, server, run, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    assert variable in refusal(cli, "analyze", server.url("s3", "run"))
    assert not any("snapshot" in path for path in server.requests)


@pytest.mark.slow
def test_a_terminal_shows_the_download(server, run):
    command = ["analyze", server.url("http", "run/rank1/snapshot.pickle")]
    assert "Downloading" in on_terminal(
        f"from tracekit import cli; cli.progress.QUIET_SECONDS = 0; cli.main({command})"
    )


def test_what_is_no_url_of_a_run_is_refused_before_any_request(cli, server, run):
    url = server.url("s3", "run")
    assert "ftp:// is not read" in refusal(cli, "analyze", server.address.replace("http", "ftp"))
    assert "names no bucket" in refusal(cli, "analyze", "s3://")
    for option in ("--html", "--rules"):
        assert "Give a local path" in refusal(cli, "analyze", run, option, f"{url}/a.html")
    with pytest.raises(tracekit.TracekitError, match="lost a slash"):
        tracekit.analyze(Path(url))
    assert server.requests == []
