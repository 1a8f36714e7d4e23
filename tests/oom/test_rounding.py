"""What the allocator adds to each request is allocated, as torch's own message has it, and is no cache."""

import re

import pytest

from tests.builders import BUILD, FIXTURES, FORWARD, GIB, MIB, Snapshot, first_device, oom_log

UNITS = {"KiB": 1 << 10, "MiB": MIB, "GiB": GIB}


def printed(label, text):
    return float(re.search(rf"^ +{re.escape(label)} +([\d.]+)", text, re.MULTILINE)[1])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["failing-denoiser-with-average", "failing-notebook-trials", "failing-policy-rollout"])
def test_a_snapshot_alone_gives_the_figures_of_torchs_message(cli, case):
    message = (FIXTURES / case / "job.log").read_text()
    allocated = float(re.search(r"([\d.]+) GiB is allocated by PyTorch", message)[1])
    cached, unit = re.search(r"([\d.]+) (\w+) is reserved by PyTorch but unallocated", message).groups()
    screen = cli("analyze", FIXTURES / case / "rank0.snapshot.pickle.gz").stdout
    assert printed("allocated", screen) == allocated
    assert printed("+ cached", screen) == round(float(cached) * UNITS[unit] / GIB, 2)


def nearly_full_segments(**settings):
    """Each of 512 segments has one block, and 1 MiB to spare, which is too little to split off."""
    job = Snapshot(**settings)
    job.alloc(512, BUILD)
    for _ in range(512):
        job.alloc(11 * MIB, FORWARD, at=job.reserve(12 * MIB))
    return job


@pytest.mark.parametrize(("expandable", "cached"), [(False, 0), (True, 512 * MIB)])
def test_a_remainder_is_cache_only_where_the_allocator_splits_it_off(tmp_path, expandable, cached):
    job = nearly_full_segments(expandable_segments=expandable)
    job.oom(11 * MIB)
    assert first_device(job.analyze(tmp_path))["oom"]["account"]["cached_bytes"] == cached


def test_tiny_tensors_take_a_whole_block_each(tmp_path):
    job = Snapshot()
    start = job.reserve(2 * MIB)
    for offset in range(0, 2 * MIB, 512):
        job.alloc(4, FORWARD, at=start + offset)
    job.oom(4)
    assert first_device(job.analyze(tmp_path))["oom"]["account"]["cached_bytes"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("history_has_the_failure", [True, False])
def test_the_message_is_matched_with_its_snapshot_whatever_the_rounding(tmp_path, history_has_the_failure):
    job = nearly_full_segments()
    if history_has_the_failure:
        job.oom(GIB, free=100 * MIB)
    oom = first_device(job.analyze(tmp_path, oom_log(tmp_path, allocated="6.00 GiB")))["oom"]
    assert (oom["live_bytes"], oom["account"]["capacity_bytes"]) == (512 * 11 * MIB + 512, 80 * GIB)
