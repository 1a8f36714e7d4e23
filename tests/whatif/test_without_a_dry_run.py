"""The changes to a model's training that a timeline is enough for, and the refusal of those that it is not."""

import json

import pytest

import tracekit
from tests.builders import FIXTURES

RUNS = {run["name"]: run for run in json.loads((FIXTURES / "planned-runs.json").read_text())}


@pytest.fixture(scope="module")
def plain():
    return tracekit.analyze(FIXTURES / "plain-gpt2")


@pytest.fixture(autouse=True)
def no_dry_run(monkeypatch):
    monkeypatch.setattr("tracekit.whatif.dry_runs.simulate", lambda *_: pytest.fail("it took a dry run"))


def test_8_bit_adam_keeps_less_than_adam_and_more_than_adafactor(plain):
    def state(optimizer):
        return plain.whatif(optimizer=optimizer).to_dict()["by_category"].get("optimizer_state", 0)

    assert state("adamw") > state("adamw_8bit") > 10 * state("adafactor")
    assert state("sgd") == 0


def test_a_fused_loss_saves_at_least_the_32_bit_logits():
    analysis = tracekit.analyze(FIXTURES / "llama-lora")
    job = RUNS["lora"]
    logits = job["set"]["micro_batch"] * job["set"]["sequence_length"] * job["config"]["vocab_size"] * 4
    assert analysis.whatif().peak_bytes - analysis.whatif(fused_loss=True).peak_bytes >= logits


def test_a_fused_loss_is_refused_for_a_job_without_logits():
    with pytest.raises(tracekit.TracekitError, match="no cross-entropy"):
        tracekit.analyze(FIXTURES / "mlp-plain").whatif(fused_loss=True)


def test_a_change_to_an_fsdp_job_is_near_the_job_that_ran_with_it():
    prediction = tracekit.analyze(FIXTURES / "llama-fsdp").whatif(micro_batch=1, sequence_length=96)
    assert prediction.peak_bytes == pytest.approx(RUNS["fsdp-small"]["measured"]["peak_requested"], rel=0.05)


def test_fsdps_offload_moves_the_optimizers_state_to_the_host():
    analysis = tracekit.analyze(FIXTURES / "llama-fsdp")
    state = analysis.whatif().to_dict()["by_category"]["optimizer_state"]
    offloaded = analysis.whatif(offload_optimizer="cpu").to_dict()
    assert "optimizer_state" not in offloaded["by_category"]
    assert offloaded["host_by_category"]["optimizer_state"] == pytest.approx(state, rel=0.01)


def test_twice_the_ranks_halve_fsdps_optimizer_state():
    analysis = tracekit.analyze(FIXTURES / "llama-fsdp")
    now, then = (analysis.whatif(world_size=ranks).to_dict()["by_category"]["optimizer_state"] for ranks in (4, 8))
    assert then == pytest.approx(now / 2, rel=0.01)


def test_lora_says_what_it_needs(plain):
    with pytest.raises(tracekit.TracekitError, match=r"config\.json beside the capture"):
        plain.whatif(lora_rank=8)


def test_weights_under_autocast_are_known_to_have_32_bits(plain):
    assert plain.whatif().to_dict()["present"]["precision"] == "mixed"
