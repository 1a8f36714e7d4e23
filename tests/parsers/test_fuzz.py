"""Seeded mutations of real files. TRACEKIT_FUZZ multiplies the number of examples."""

import gzip
import json
import os
import pickle
import re
from functools import cache

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tracekit
from tests.builders import FIXTURES
from tests.files import write
from tests.parsers.log.test_logs import timers, usage
from tests.parsers.test_configs import JSON, PRINT
from tests.parsers.test_deepcompile_csv import CSV

TABLES = ("allocations", "operators", "modules", "timeline", "steps", "ranks", "findings")
VALUES = [None, -1, 0, 1, 2**31, 2**49, 2**62, 2**64, -(2**63), 10**400, 1.5, float("nan"), "x", "", "\ud800", "auto"]
VALUES += [[], {}, [[]], True, False]
NUMBERS = [b"0", b"-1", b"0.00", b"1e400", b"999999999", b"9" * 15, b"9" * 19, b"9" * 5000, "\u0663".encode(), b""]
SCRAPS = [b"", b'"', b"\\", b"\0", b"\xff", b"\n", b"{", b"}", b"[", b"]", b",", b"(", b"\x1b[", b"N/A", b"/*"]


def examples(count):
    return settings(max_examples=count * int(os.environ.get("TRACEKIT_FUZZ", "1")), phases=[Phase.generate])


def slow(kind):
    return pytest.param(kind, marks=pytest.mark.slow)


def unpacked(name):
    return gzip.decompress((FIXTURES / name).read_bytes())


@cache
def sample(kind):
    if kind == "trace":
        trace = json.loads(unpacked("mlp-plain/rank0.trace.json.gz"))
        # Thinned, so that a mutation is likely to hit something that the analysis reads.
        trace["traceEvents"] = [
            event
            for index, event in enumerate(trace["traceEvents"])
            if event.get("cat") in ("cpu_instant_event", "user_annotation") or index % 7 == 0
        ]
        return json.dumps(trace).encode()
    if kind == "log":
        return (
            f'dist_world_size=2 num_local_procs=2\n"hidden_size": 64,\n"num_layers": 2,\n{PRINT}json = {JSON}\n'
            f"partition count [2] and sizes[(1000, False)]\n{usage('step') * 2}{timers(5, 6, 7)}"
            "OVERFLOW! Rank 0 Skipping step\n1 pytorch allocator cache flushes since last step\n"
            "| 0 11 C python 90MiB |\n| 1 11 C python 900MiB |\ntrain_mem_gpu_alloc_delta = 5MB\nreturn code = -9\n"
        ).encode() + (FIXTURES / "oom-neighbour/rank0.log").read_bytes()[-900:]
    return {
        "snapshot": unpacked("oom-buckets/rank0.snapshot.pickle.gz"),
        "gzip": (FIXTURES / "oom-logits/rank0.snapshot.pickle.gz").read_bytes(),
        "config": (FIXTURES / "zero3-offload/ds_config.json").read_bytes(),
        "graph": CSV.encode(),
    }[kind]


def check(folder, kind, data):
    paths = [write(folder, data)]
    if kind == "config":
        paths.append(write(folder, sample("log").replace(b"json = ", b""), "job.log"))
    try:
        analysis = tracekit.analyze(*paths)
    except tracekit.TracekitError as error:
        assert error.path == str(paths[0])
        return
    assert "\x1b" not in str(analysis)
    document = json.loads(json.dumps(analysis.to_dict(), allow_nan=False))
    for device in document["devices"]:
        peak, time = device["peak"], device["time"]
        assert peak is None or sum(peak["by_category"].values()) == peak["bytes"]
        assert time is None or sum(time["by_part"].values()) == pytest.approx(time["step_ms"], rel=1e-6, abs=0.01)
    tables = {name: getattr(analysis, name) for name in TABLES}
    assert (tables["allocations"]["size"] >= 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [slow("trace"), "snapshot", "gzip", "log", "config", "graph"])
@examples(10)
@given(random=st.randoms(use_true_random=True))
def test_damaged_bytes(tmp_path_factory, kind, random):
    data = bytearray(sample(kind))
    for _ in range(random.choice([1, 2, 8])):
        at, source = random.randrange(len(data) + 1), random.randrange(len(data) + 1)
        new = random.choice([random.choice(SCRAPS), random.randbytes(1), data[source : source + 200]])
        data[at : at + random.choice([0, 1, len(new), 50])] = new
    check(tmp_path_factory.mktemp("bytes"), kind, data[: random.choice([None, None, at])])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["log", "graph"])
@examples(25)
@given(random=st.randoms(use_true_random=True))
def test_odd_figures(tmp_path_factory, kind, random):
    share, lines = (
        random.choice([0.03, 0.1, 0.5]),
        [line for line in sample(kind).split(b"\n") if random.random() < 0.8],
    )
    data = re.sub(
        rb"\d+(\.\d+)?", lambda old: random.choice(NUMBERS) if random.random() < share else old[0], b"\n".join(lines)
    )
    check(tmp_path_factory.mktemp("figures"), kind, data)


def places(value, found, seen, path=()):
    """Each (container, key), grouped by its keys from the top, so that rare fields are hit as often as common ones."""
    if isinstance(value, dict | list) and id(value) not in seen:
        seen.add(id(value))
        for key in value if isinstance(value, dict) else range(len(value)):
            inner = (*path, key if isinstance(key, str) else "")
            found.setdefault(inner, []).append((value, key))
            places(value[key], found, seen, inner)
    return found


@pytest.mark.parametrize("kind", [slow("trace"), slow("snapshot"), "config"])
@examples(10)
@given(random=st.randoms(use_true_random=True))
def test_odd_values(tmp_path_factory, kind, random):
    document = (pickle if kind == "snapshot" else json).loads(sample(kind))
    groups = list(places(document, {}, set()).values())
    for group in random.sample(groups, 6 if kind == "trace" else 1):
        value, remove = random.choice(VALUES), random.random() < 0.2
        for container, key in random.sample(group, random.choice([1, len(group) // 2 or 1, len(group)])):
            if remove and isinstance(container, dict):
                del container[key]
            else:
                container[key] = value
    check(
        tmp_path_factory.mktemp("values"), kind, pickle.dumps(document) if kind == "snapshot" else json.dumps(document)
    )
