import textwrap

import pytest

from tests.builders import GIB, MIB
from tracekit.parsers import read
from tracekit.parsers.bounds import Bounds

MODERN = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of 16.00 GiB "
    "of which 512.00 MiB is free. Of the allocated memory 12.00 GiB is allocated by PyTorch, and 3.00 GiB is reserved "
    "by PyTorch but unallocated."
)
OLD = (
    "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 1; 16.00 GiB total capacity; 12.00 GiB already allocated; "
    "512.00 MiB free; "
)


def read_text(folder, text, encoding="utf-8"):
    (folder / "file").write_bytes(text.encode(encoding))
    return read(folder / "file", Bounds())


@pytest.mark.parametrize(
    "text",
    [
        MODERN,
        OLD + "3.00 GiB cached)",
        OLD + "15.00 GiB reserved in total by PyTorch)",
        MODERN.replace("capacity", "capacty"),
        MODERN.replace("CUDA", "HIP"),
        MODERN.replace("PyTorch, and", "PyTorch, with 1.00 GiB allocated in private pools (e.g., CUDA Graphs), and"),
        " 12%|#   | 3/25 [00:01<00:09]\x1b[31m" + MODERN + "\x1b[0m",
        "\r\n".join(textwrap.wrap(MODERN, 70, break_long_words=True)),
        "{'loss': 2.5}\n[2026-01-01 10:00:00] [INFO] step 3\n10.0.0.1: " + MODERN,
    ],
    ids=["modern", "2018", "reserved", "misspelt", "hip", "private-pools", "progress-bar", "wrapped", "prefixed"],
)
def test_every_wording_gives_the_same_figures(tmp_path, text):
    (m,) = read_text(tmp_path, text).messages
    assert (m.request, m.device, m.capacity, m.free) == (2 * GIB, "cuda:1", 16 * GIB, 512 * MIB)
    assert (m.allocated, m.cached) == (12 * GIB, 3 * GIB)


def test_powershell_encoding(tmp_path):
    assert read_text(tmp_path, MODERN, "utf-16").messages == read_text(tmp_path, MODERN).messages != ()


def test_a_message_that_torch_cut_off_borrows_nothing_from_the_next(tmp_path):
    cut, whole = read_text(tmp_path, "CUDA out of memory. Tried to allocate 20.00 MiB. GPU \n" + MODERN).messages
    assert (cut.request, cut.capacity, whole.capacity) == (20 * MIB, None, 16 * GIB)


def test_the_async_allocators_message(tmp_path):
    (m,) = read_text(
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
    messages = read_text(tmp_path, "\n".join(lines)).messages
    assert [(m.rank, m.traceback.site(1)) for m in messages] == [(0, "train.py:10"), (1, "train.py:11")]


def test_config_defaults_floats_aliases_and_auto(tmp_path):
    config = read_text(
        tmp_path,
        '{"train_micro_batch_size_per_gpu": "auto", "zero_optimization":'
        ' {"stage": 3, "cpu_offload": true, "offload_param": {}, "stage3_max_live_parameters": 2e9}}',
    )
    assert (config.stage, config.micro_batch, config.overlap_comm) == (3, None, True)
    assert (config.offload_optimizer, config.offload_param) == (True, False)
    assert (config.reduce_bucket_size, config.count("zero_optimization.stage3_max_live_parameters")) == (
        500_000_000,
        2_000_000_000,
    )
