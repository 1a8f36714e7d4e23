"""The room outside torch, and the cards that can be named."""

import pytest

import tracekit
from tests.builders import BUILD, FIXTURES, FORWARD, GIB, MIB, Snapshot, notes, oom_log
from tests.whatif.jobs import analysed
from tracekit.gpus import GPU_NAMES, usable_bytes


@pytest.fixture
def eight_ranks():
    return analysed("zero2-llama-530m")


@pytest.mark.slow
@pytest.mark.parametrize(("spare", "fits"), [(0.5, False), (2, None), (4, None), (6, True)])
def test_several_ranks_fit_only_with_the_most_that_real_jobs_hold_outside_torch(eight_ranks, spare, fits):
    peak = eight_ranks.whatif().peak_bytes
    assert eight_ranks.whatif(capacity=peak + round(spare * GIB)).fits is fits


def failed_alone(folder):
    job = Snapshot()
    job.alloc(GIB, BUILD)
    job.train_step(activation=2 * GIB, weight=GIB)
    job.alloc(9 * GIB, FORWARD)
    job.oom(GIB, free=100 * MIB)
    log = oom_log(folder, middle="Including non-PyTorch memory, this process has 12.00 GiB memory in use. ")
    return job.analyze(folder, log)


def test_a_measurement_replaces_the_range_until_the_ranks_change(tmp_path):
    analysis = failed_alone(tmp_path)
    assert analysis.whatif(capacity="50GiB").to_dict()["available_range_bytes"] == [48 * GIB, 48 * GIB]
    least, most = analysis.whatif(capacity="50GiB", zero_stage=3, world_size=8).to_dict()["available_range_bytes"]
    assert least <= (50 - 4.16) * GIB < 48 * GIB <= most


@pytest.mark.slow
@pytest.mark.parametrize("name", ["H100", "h100", "NVIDIA H100 80GB HBM3"])
def test_an_80_gb_card_has_what_torch_reports(eight_ranks, name):
    by_name, by_size = eight_ranks.whatif(gpu=name), eight_ranks.whatif(capacity="79.18GiB")
    assert by_name.to_dict() == by_size.to_dict()


@pytest.mark.slow
@pytest.mark.parametrize(("on_the_box", "card"), [("24GiB", "L4"), ("48GiB", "L40S"), ("80GiB", "H100")])
def test_the_size_on_the_box_promises_no_more_than_a_card_sold_as_that(eight_ranks, on_the_box, card):
    by_size, by_name = eight_ranks.whatif(capacity=on_the_box), eight_ranks.whatif(gpu=card)
    assert by_size.to_dict()["available_bytes"] <= by_name.to_dict()["available_bytes"]
    assert "sold as" in notes(by_size)


@pytest.mark.parametrize("words", [("--gpu", "A100"), ("--gpu", "A40-12Q"), ("--gpu", "H100", "--capacity", "9GiB")])
def test_a_card_whose_size_is_in_doubt_is_refused(cli, words):
    result = cli("whatif", FIXTURES / "zero2-llama-530m", *words)
    assert result.exit_code == 2
    assert words[1] in result.stderr


@pytest.mark.parametrize(
    ("name", "reported_gib"),
    [
        ("NVIDIA B200", 178.35),
        ("NVIDIA H20", 95.0),
        ("NVIDIA H800 PCIe", 79.1),
        ("NVIDIA A10", 21.99),
        ("NVIDIA A10G", 21.98),
        ("NVIDIA L40", 44.4),
        ("AMD Instinct MI300X", 191.69),
        ("NVIDIA H100 NVL", 93.1),
        ("NVIDIA A100-SXM4-40GB", 39.39),
        ("a100_80g", 79.15),
        ("A100 80 GB PCIe", 79.15),
        ("Tesla V100-SXM2-32GB", 31.74),
        ("NVIDIA GeForce RTX 4090", 23.52),
        ("rtx4090", 23.52),
        ("NVIDIA RTX A6000", 47.4),
    ],
)
def test_a_card_is_known_by_the_name_that_its_driver_gives(name, reported_gib):
    assert reported_gib - 0.1 <= usable_bytes(name) / GIB <= reported_gib + 0.001


@pytest.mark.parametrize(
    "name",
    [
        "H100 96GB",
        "H20-3e",
        "H20 141GB",
        "RTX 4090 48GB",
        "RTX 4090 D",
        "RTX 4090 Laptop GPU",
        "NVIDIA L40S-24Q",
        "GRID A100D-20C",
        "NVIDIA H100 80GB HBM3 MIG 1g.10gb",
        "A100-80GB 3g.40gb",
        "A100 40GB 80GB",
        "2 x H100",
        "NVIDIA",
    ],
)
def test_a_slice_or_another_edition_never_gets_its_namesakes_size(name):
    with pytest.raises(tracekit.TracekitError, match="not known"):
        usable_bytes(name)


def test_every_listed_card_is_known_by_its_listed_name():
    assert all(usable_bytes(name) > 8 * GIB for name in GPU_NAMES)
