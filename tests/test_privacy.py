"""No secret from a capture reaches any output, and no page or Markdown shows where it was made."""

import base64
import gzip
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.builders import CALL, FIXTURES, MIB, Snapshot, stack
from tests.log_texts import MAIN, message, traceback
from tests.timed import Timed, timer_log
from tracekit.privacy import MASK, masked, shareable

SECRET = "s3cr3t"
KEY = SECRET + "0aB" * 8
SIGNED = f"https://store.example/d.tar?X-Amz-Signature={SECRET}"


@pytest.mark.parametrize(
    "text",
    [
        "Command '['python', 'train.py', '--hub_token', '{}']' returned non-zero exit status 1.",
        "python train.py --hub-token {} --lr 1",
        "python train.py --wandb_api_key={} --lr 1",
        "AWS_SECRET_ACCESS_KEY={} python train.py",
        "os.environ['HF_TOKEN'] = '{}'",
        "Namespace(accessToken='{}', lr=1)",
        '{{"db_password": "two {} words"}}',
        '{{\\"client_secret\\": \\"{}\\"}}',
        "aws_secret_access_key = {}",
        "password: {}",
        "password=2024-{}",
        "Invalid token: {}",
        "BACKEND_TOKEN={}",
        "export HF_TOKEN_WRITE={}",
        "  wandb_api_key ............ {}",
        "Incorrect API key provided: {}",
        "Server=db;Pwd={};",
        "requests.get(url, auth=('me', '{}'))",
        "Cookie: a=1; session={}",
        "Authorization: Api-Key {}",
        "cannot read s3://me:a/{}/b@bucket/key",
        "Authorization: Bearer {}",
        "AccountName=me;AccountKey={};EndpointSuffix=x",
        "postgres://me:{}@db.example/runs",
        "https://me:p@{}@store.example/d.tar",
        "git clone https://{}@git.example/team/code",
        "403 for url: https://store.example/d.tar?sv=2020&sig={} (retrying)",
        "Max retries exceeded with url: /d.tar?Expires=1&Signature={} (Caused by x)",
        "https://hooks.slack.com/services/T0/B0/{}",
        "curl -u me:{} store.example",
        "docker login registry.example -u me -p {}",
    ],
)
def test_a_secret_is_known_by_its_place(text):
    hidden = masked(text.format(SECRET))
    assert SECRET not in hidden
    assert MASK in hidden
    assert hidden[:6] == text.format(SECRET)[:6]


@pytest.mark.parametrize("text", ["hf_{}", "ghp_{}", "sk-proj-{}", "['wandb', 'login', '{}']", "WANDB_KEY={}"])
def test_a_key_is_known_by_its_issuer_or_its_length(text):
    assert re.fullmatch(r"failed with .*\*\*\*\W* again", masked(f"failed with {text.format(KEY)} again"))


@pytest.mark.parametrize(
    "text",
    [
        "ValueError: set tokenizer.pad_token = tokenizer.eos_token",
        "next_token = logits.argmax(-1)",
        "KeyError: 'token'",
        "Missing key: model.layers.0.self_attn.q_proj.weight",
        "Unknown token: <|im_start|>",
        "Error in forward_pass: CUDA out of memory",
        "http://localhost:8000/runs/a@b",
        "max_new_tokens=512, hub_token=None, token: 17",
        "python train.py --eos_token </s> --use_auth_token --lr 1",
        "Missing key(s) in state_dict: key: model.embed_tokens.weight",
        "see https://pytorch.org/docs/stable/notes/cuda.html#environment-variables",
        "site-packages/huggingface_hub/hf_api.py:hf_hub_download",
        "void cub::DeviceRadixSortKernel<unsigned long, KeyT>(pass_t::key const*)",
    ],
)
def test_what_only_looks_like_a_secret_stays(text):
    assert masked(text) == text


@given(st.lists(st.sampled_from(["token", "=", "'", '"', " ", "://", "@", "?", "--", "key", "a1", ":"])).map("".join))
def test_masking_again_reveals_nothing_and_fails_on_nothing(text):
    assert masked(masked(text)).count("a1") <= masked(text).count("a1") <= text.count("a1")


def unpacked(page):
    """Returns a page with all that is compressed inside it."""
    blobs = re.findall(r"H4sI[A-Za-z0-9+/=]+", page)
    assert blobs or "octet-stream" not in page
    return re.sub(r"[A-Za-z0-9+/=]{100,}", "", page) + "".join(
        gzip.decompress(base64.b64decode(blob)).decode() for blob in blobs
    )


@pytest.mark.slow
def test_no_output_shows_a_secret_from_any_kind_of_input(tmp_path, cli):
    for side, size in (("a", 1), ("b", 2)):
        run = tmp_path / side
        Timed().steps(lambda trace, size=size: trace.host(f"fetch {SIGNED}", 200 * size)).save(run)
        snapshot = Snapshot()
        snapshot.alloc(size * 100 * MIB, [*stack("/job/a.py:forward"), {"filename": SIGNED, "name": "f", "line": 1}])
        snapshot.save(run)
        config = {
            "zero_optimization": {"stage": 2},
            "comet": {"api_key": SECRET + side},
            "hub": {"auth": SECRET + side},
        }
        (run / "ds.json").write_text(json.dumps(config))
    reading = f"loaded {SIGNED}\nMA 2.0 GB  Max_MA 70 GB  CA 71.0 GB\n"
    error = traceback([MAIN], f"HTTPError: {'Forbidden ' * 13} https://me:{SECRET * 5}@store.example")
    logs = [timer_log(tmp_path / "error.log", more=reading + error), tmp_path / "oom.log"]
    logs[1].write_text(traceback([("/job/train.py", 4, "<module>", f"load(token='{SECRET}')")], message()))
    commands = [
        ("analyze", tmp_path / "b"),
        ("diff", tmp_path / "a", tmp_path / "b"),
        *(("analyze", log) for log in logs),
    ]
    for command in commands:
        for form in (["-v"], ["--json"], ["--markdown", "--html", tmp_path / "page.html"]):
            done = cli(*command, *form)
            assert done.exit_code == 0, done.stderr
            assert SECRET not in done.output
        assert SECRET not in unpacked((tmp_path / "page.html").read_text())
    for table in ("allocations", "operators", "findings"):
        assert cli("export", tmp_path / "b", "--table", table, "-o", tmp_path / "t.csv").exit_code == 0
        assert SECRET not in (tmp_path / "t.csv").read_text()


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("No such file: '/home/ada/data/a.json'", "No such file: '.../a.json'"),
        ("Run: /home/ada, /Users/ada/run", "Run: ~, .../run"),
        ("in /scratch/ada/venv/lib/python3.11/site-packages/torch/nn/x.py:3", "in torch/nn/x.py:3"),
        (r"C:\Users\Ada King\job\train.py failed", ".../train.py failed"),
        ("/Users/Ada King/job/train.py failed", ".../train.py failed"),
        ("-I/home/ada/include PATH=/bin:/home/ada/bin", "-I.../include PATH=/bin:.../bin"),
        ("sqlite:////home/ada/runs.db", "sqlite:///.../runs.db"),
        (r"bad pattern '\s+\d'", r"bad pattern '\s+\d'"),
        ("../../home/ada/run and ~/ada/run", ".../run and .../run"),
        (
            "runs/before, /dev/shm, 3 GB/s, https://a.example/b/c",
            "runs/before, /dev/shm, 3 GB/s, https://a.example/b/c",
        ),
    ],
)
def test_a_path_is_shown_without_its_home(text, shown):
    assert shareable(text) == shown


@pytest.mark.slow
@pytest.mark.parametrize("home", ["/home/ada", "/mnt/nfs/ada", "C:/Users/ada"])
def test_a_page_has_paths_from_the_projects_root_and_from_a_packages(tmp_path, cli, home):
    def frame(file):
        return [{"filename": f"{home}/{file}", "name": "forward", "line": 7}]

    snapshot = Snapshot()
    inner = frame("env/site-packages/timm/vit.py") + frame("work/job/src/net.py")
    snapshot.alloc(MIB, inner + CALL[:1] + frame("work/job/scripts/train.py"))
    (run := tmp_path / "home/ada/run").mkdir(parents=True)
    done = cli("analyze", snapshot.save(run), "--markdown", "--html", tmp_path / "page.html")
    page = unpacked((tmp_path / "page.html").read_text())
    assert not re.search(r"\bada\b", done.stdout + page)
    assert [path for path in ("timm/vit.py", "src/net.py", "scripts/train.py") if f"  {path}:7" not in page] == []


@pytest.mark.slow
def test_the_page_of_a_real_recording_has_no_absolute_path(tmp_path, cli):
    cli("analyze", FIXTURES / "recorded-zero3-oom", "--html", tmp_path / "page.html")
    assert re.findall(r"[\s\"'(]/[\w.-]+/[\w./-]+\.py", unpacked((tmp_path / "page.html").read_text())) == []
