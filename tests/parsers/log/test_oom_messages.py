import textwrap

import pytest

from tests.builders import GIB, MIB, first_device, notes
from tests.files import analyze, parse

MODERN = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of 16.00 GiB "
    "of which 512.00 MiB is free. Of the allocated memory 12.00 GiB is allocated by PyTorch, and 3.00 GiB is reserved "
    "by PyTorch but unallocated."
)
OLD = (
    "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 1; 16.00 GiB total capacity; 12.00 GiB already allocated; "
    "512.00 MiB free; "
)


@pytest.mark.parametrize(
    "text",
    [
        MODERN,
        OLD + "3.00 GiB cached)",
        OLD + "15.00 GiB reserved in total by PyTorch)",
        OLD + "15.50 GiB allowed; 15.00 GiB reserved in total by PyTorch) If reserved memory is >> allocated memory",
        OLD.replace("CUDA", "NPU").replace("GPU", "NPU") + "11.00 GiB current active; 3.00 GiB cached)",
        MODERN.replace("CUDA", "XPU"),
        MODERN.replace("GPU 1", "GPU \x01"),
        MODERN.replace(" ", "\xa0"),
        MODERN.replace("capacity", "capacty"),
        MODERN.replace("CUDA", "HIP"),
        MODERN.replace("PyTorch, and", "PyTorch, with 1.00 GiB allocated in private pools (e.g., CUDA Graphs), and"),
        " 12%|#   | 3/25 [00:01<00:09]\x1b[31m" + MODERN + "\x1b[0m",
        "\r\n".join(textwrap.wrap(MODERN, 70, break_long_words=True)),
        "{'loss': 2.5}\n[2026-01-01 10:00:00] [INFO] step 3\n10.0.0.1: " + MODERN,
    ],
    ids=lambda text: "",
)
def test_every_wording_gives_the_same_figures(tmp_path, text):
    (m,) = parse(tmp_path, text).messages
    assert (m.request, m.device[-2:], m.capacity, m.free) == (2 * GIB, ":1", 16 * GIB, 512 * MIB)
    assert (m.allocated, m.cached) == (12 * GIB, 3 * GIB)


def test_a_message_that_torch_cut_off_borrows_nothing_from_the_next(tmp_path):
    cut, whole = parse(tmp_path, "CUDA out of memory. Tried to allocate 20.00 MiB. GPU \n" + MODERN).messages
    assert (cut.request, cut.capacity, whole.capacity) == (20 * MIB, None, 16 * GIB)


def test_the_async_allocators_message(tmp_path):
    (m,) = parse(
        tmp_path,
        "Allocation on device 0 would exceed allowed memory. (out of memory)\nCurrently allocated     : 7.00 GiB\n"
        "Requested               : 2.00 GiB\nDevice limit            : 8.00 GiB\nFree (according to CUDA): 0 bytes\n"
        "PyTorch limit (set by user-supplied memory fraction)\n                        : 17179869184.00 GiB",
    ).messages
    assert (m.request, m.allocated, m.capacity, m.free, m.allowed) == (2 * GIB, 7 * GIB, 8 * GIB, 0, None)


def test_interleaved_ranks_keep_their_own_tracebacks(tmp_path):
    lines = [f"[rank{rank}]: Traceback (most recent call last):" for rank in (0, 1)]
    lines += [f'[rank{rank}]:   File "/job/train.py", line {rank + 10}, in main' for rank in (0, 1)]
    lines += [f"[rank{rank}]: {MODERN}" for rank in (0, 1)]
    messages = parse(tmp_path, "\n".join(lines)).messages
    assert [(m.rank, m.traceback.site(1)) for m in messages] == [(0, "train.py:10"), (1, "train.py:11")]


PREFIXES = [
    "",
    "[rank2]: ",
    "10.0.0.1: ",
    "node-07: [rank2]: ",
    " 3: ",
    "[default0]:",
    "[1,2]<stderr>:",
    "[1,mpirank:2,algo-1]<stdout>:",
    "\x1b[36m(RayTrainWorker pid=7, ip=10.0.0.1)\x1b[0m ",
    "2026-01-01T10:00:00.1234567Z ",
]


@pytest.mark.parametrize("prefix", PREFIXES)
def test_a_line_for_each_sentence_under_any_prefix(tmp_path, prefix):
    (m,) = parse(tmp_path, prefix + MODERN.replace(". ", f".\n{prefix}")).messages
    assert (m.request, m.capacity, m.cached) == (2 * GIB, 16 * GIB, 3 * GIB)
    assert m.rank == (2 if "rank" in prefix or "<std" in prefix else None)


def test_a_hard_wrap_may_fall_anywhere(tmp_path):
    whole = parse(tmp_path, MODERN).messages
    for width in range(20, 90):
        lines = [MODERN[at : at + width] for at in range(0, len(MODERN), width)]
        assert parse(tmp_path, "\n".join(lines)).messages == whole
        assert parse(tmp_path, "\n".join(map(str.strip, lines))).messages == whole


def test_processes_in_any_order_less_those_of_unknown_size(tmp_path):
    processes = (
        "Process 7 has 1017.01 MiB memory in use. Including non-PyTorch memory, this process has 14.00 GiB memory "
        "in use. Process 8 has 17179869184.00 GiB memory in use. 15.00 GiB allowed; Of the"
    )
    (m,) = parse(tmp_path, MODERN.replace("Of the", processes)).messages
    assert (m.this_process, m.other_processes, m.allowed) == (14 * GIB, ((7, round(1017.01 * MIB)),), 15 * GIB)


@pytest.mark.parametrize(
    ("text", "device", "request_bytes", "told"),
    [
        ("CUDA out of memory. Tried to allocate more than 1EB memory.", "cuda:0", 0, "1 EB"),
        ("RuntimeError: CUDA error: out of memory", "cuda:0", 0, "outside"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "cuda:0", 0, "outside"),
        ("NCCL WARN Cuda failure 2 'out of memory'", "cuda:0", 0, "outside"),
        ("torch.OutOfMemoryError: Allocation on device ", "cuda:0", 0, "Out of memory"),
        ("torch.OutOfMemoryError: CUDA out of memory. Some later wording.", "cuda:0", 0, "Out of memory"),
        (
            "DefaultCPUAllocator: can't allocate memory: you tried to allocate 99 bytes. Error code 12",
            "cpu",
            99,
            "99 B",
        ),
        ("DefaultCPUAllocator: not enough memory: you tried to allocate 99 bytes.", "cpu", 99, "99 B"),
        ("CUDA out of memory. Tried to allocate 6080.25 GiB. GPU ", "cuda:0", 6080.25 * GIB, "6080.25 GiB"),
        (
            "MPS backend out of memory (MPS allocated: 8.00 GB, other allocations: 1.00 GB, max allowed: 9.07 GB). "
            "Tried to allocate 256 bytes on private pool.",
            "mps:0",
            256,
            "8.00 GiB",
        ),
    ],
)
def test_messages_with_few_figures_or_none(tmp_path, text, device, request_bytes, told):
    analysis = analyze(tmp_path, text)
    found = first_device(analysis)
    assert (found["device"], found["oom"]["request_bytes"] or 0) == (device, request_bytes)
    assert told in str(analysis)


def test_code_that_mentions_the_error_is_no_error(tmp_path):
    assert not parse(tmp_path, '    if "CUDA out of memory" in str(e):\nexcept RuntimeError: pass').messages


def test_the_last_failure_counts_even_if_it_repeats_an_earlier_one(tmp_path):
    text = "\n".join([MODERN, MODERN.replace("2.00 GiB.", "1.00 GiB."), MODERN])
    assert first_device(analyze(tmp_path, text))["oom"]["request_bytes"] == 2 * GIB


def test_more_allocated_than_the_device_holds(tmp_path):
    assert "spilled into host memory" in notes(analyze(tmp_path, MODERN.replace("12.00 GiB", "19.84 GiB")))
