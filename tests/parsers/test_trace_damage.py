"""Traces that Kineto, a killed job or a copy has damaged."""

import bz2
import gzip
import lzma
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from xopen import xopen

import tracekit
from tests.builders import Trace, by_size, first_device, notes
from tests.files import analyze, parse
from tracekit.parsers.trace import reader as trace_parser
from tracekit.parsers.trace import stream


def three(**options):
    trace = Trace(distributedInfo={"rank": 3})
    trace.alloc(512, "aten::first")
    with trace.span("NAME", "python_function", extra="ARG"):
        trace.alloc(1024)
    trace.alloc(2048, "aten::last")
    return trace.text(**options).encode()


def sizes(capture):
    return capture.events["size"].to_list()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"indent": 2}, {"sort_keys": True, "separators": (",", ":")}])
@pytest.mark.parametrize(
    ("raw", "name"),
    [
        (rb'exec("x")', 'exec("x")'),
        (rb'one " quote', 'one " quote'),
        (rb'f({"a": 1, "b": ["c"]})', 'f({"a": 1, "b": ["c"]})'),
        (b'def f():\n    return "x"', 'def f():\n    return "x"'),
        (b"a\x01b", "a\x01b"),
        (b"a\xff\xfeb", "a\ufffd\ufffdb"),
        (b"C:\\Users\\", "C:\\Users\\"),
        (rb"C:\users\x", r"C:\users\x"),
        (rb"half \ud83d", "half ?"),
    ],
)
def test_names_are_repaired_and_counted(tmp_path, raw, name, options):
    data = three(**options).replace(b"NAME", raw)
    capture = parse(tmp_path, data)
    assert sizes(capture) == [512, 1024, 2048]
    assert [frame.name for frame in capture.stacks[capture.events["stack"][1]]] == [name]
    (note,) = map(str, capture.notes)
    offset = int(re.fullmatch(r"Repaired 1 event .* at byte ([\d,]+)\.", note)[1].replace(",", ""))
    assert data[offset : offset + 1] == b"{"
    assert 0 < data.index(raw) - offset < 100


@pytest.mark.parametrize("path", [rb"C:\temp\new\run.py", rb"C:\Users\b\run.py", rb"D:\build (x86)\run.py"])
def test_windows_paths_survive_whether_or_not_they_parse_as_escapes(tmp_path, path):
    analysis = analyze(tmp_path, three().replace(b"NAME", path + b"(7): main"))
    assert by_size(analysis, "site")[1024] == "run.py:7"
    assert "Repaired 1" in notes(analysis)


@pytest.mark.parametrize(
    "value", [b"N/A", b"nan", b"-inf", b"NaN", b"1,", rb'"C:\Users\x.py;y"', b'"say "hi""', b'["\x02"]', b"1e999"]
)
def test_a_bad_argument_costs_no_event(tmp_path, value):
    capture = parse(tmp_path, three().replace(b'"ARG"', value))
    assert capture.stacks[capture.events["stack"][1]][0].name == "NAME"
    assert not any("Left out" in str(note) for note in capture.notes)


@pytest.mark.parametrize(
    "wreck",
    [
        b'{"ph": "X", "na',
        b'{"ph": "X", "args": {"a": 1}',
        b'{"ph": "X", "ts": ?, "args": {"a": [{"name": 1}, {"name": 2}]}}',
        b'{"ph": "X", "cat": "cpu_op", "name": "untimed", "ts": "soon"}',
        b'{"ph": "i", "name": "[memory]", "ts": 1, "args": {"Bytes": "many"}}',
        b"\0" * 5000,
        b"]",
        b"null",
    ],
    ids=lambda wreck: str(wreck[:30]),
)
def test_an_event_beyond_repair_costs_only_itself(tmp_path, wreck):
    capture = parse(tmp_path, three().replace(b'{"ph": "i"', wreck + b', {"ph": "i"'))
    assert sizes(capture) == [512, 1024, 2048]
    assert re.match("(Left out|Repaired) [3-9] events", str(capture.notes[0]))


@pytest.mark.slow
@given(chunk=st.integers(1, 400), raw=st.sampled_from([b'a"b', b"a\\x", b"\xff", b'"]']))
def test_damage_may_lie_across_chunks(tmp_path_factory, chunk, raw):
    data = three().replace(b"NAME", raw).replace(b"{", b'{"padding": "' + b"x" * 65_300 + b'", ', 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream, "CHUNK_BYTES", chunk)
        capture = parse(tmp_path_factory.mktemp("chunks"), data)
    assert sizes(capture) == [512, 1024, 2048]
    assert [str(note)[:16] for note in capture.notes] == ["Repaired 1 event"]


@pytest.mark.parametrize("before", [True, False])
def test_damage_outside_the_events_costs_neither_them_nor_the_rank(tmp_path, before):
    info, data = b'"INFO": ["say "hi" \xff"]', three()
    capture = parse(tmp_path, b'{"a": 1, ' + info + b"," + data[1:] if before else data[:-1] + b"," + info + b"}")
    assert (sizes(capture), capture.rank) == ([512, 1024, 2048], 3)
    assert "around the events is damaged" in str(capture.notes[0])


def test_a_cut_anywhere_keeps_every_whole_event(tmp_path):
    data = three()
    ends = [match.end() for match in re.finditer(rb'"Addr": \d+}}', data)]
    for cut in {*range(ends[0], len(data), 31), *ends, len(data) - 2, len(data) - 1}:
        capture = parse(tmp_path, data[:cut])
        assert len(sizes(capture)) == sum(end <= cut for end in ends)
        assert "truncated" in str(capture.notes[0])


def test_a_cut_trace_says_where_it_ends(tmp_path):
    assert "truncated at byte 500:" in str(parse(tmp_path, three()[:500]).notes[0])


def test_a_tail_of_zeros_is_a_cut(tmp_path):
    capture = parse(tmp_path, three()[:500] + bytes(4096))
    assert sizes(capture)[0] == 512
    assert "truncated" in str(capture.notes[0])


@pytest.mark.parametrize("lost", [4, 20])
def test_even_a_small_gzip_stream_may_be_cut(tmp_path, lost):
    capture = parse(tmp_path, gzip.compress(three())[:-lost])
    assert sizes(capture)[:2] == [512, 1024]
    assert "truncated" in str(capture.notes[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "save",
    [
        bz2.compress,
        lzma.compress,
        lambda data: gzip.compress(data[:99]) + gzip.compress(data[99:]),
        lambda data: gzip.compress(data) + bytes(512),
        lambda data: data.decode().encode("utf-16"),
        lambda data: gzip.compress(data.decode().encode("utf-16-be")),
        lambda data: b"\n" * 1000 + data,
    ],
    ids=["bzip2", "xz", "two-members", "padded", "utf-16", "utf-16-be-gzip", "blank-lines"],
)
def test_packaging_is_no_damage(tmp_path, save):
    analysis = analyze(tmp_path, save(three()))
    assert (first_device(analysis)["rank"], first_device(analysis)["peak"]["bytes"]) == (3, 3584)
    assert not re.search("truncated|damaged|Repaired", notes(analysis))


@pytest.mark.slow
@pytest.mark.parametrize("packed_as", ["gz", "bz2", "xz", "zst", None])
@pytest.mark.parametrize("named_as", ["json", "gz", "zst"])
def test_compression_is_told_by_content_whatever_the_name(tmp_path, packed_as, named_as):
    with xopen(tmp_path / "packed", "wb", threads=0, format=packed_as) as file:
        file.write(three())
    path = (tmp_path / "packed").rename(tmp_path / f"trace.{named_as}")
    assert first_device(tracekit.analyze(path))["peak"]["bytes"] == 512 + 1024 + 2048


def test_a_trace_that_is_nearly_all_python_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_parser, "_MANY_PYTHON_CALLS", 50)
    trace = Trace()
    trace.alloc(512)
    assert not parse(tmp_path, trace.text()).notes
    for _ in range(99):
        with trace.span("importlib.py(1): load", "python_function"):
            pass
    assert "Python calls are nearly all" in str(parse(tmp_path, trace.text()).notes[0])
