"""Causes that follow from a log's figures, and look-alikes from which they must not."""

import pytest

from tests.log_texts import BACKWARD, CALL, LAYER, LINEAR, MAIN, SITE, bar, found, message, traceback, verdict
from tests.parsers.test_arguments import PRINTED_MODEL

FORWARD = [MAIN, CALL, LAYER, CALL, LINEAR]
TRAINER = (f"{SITE}/transformers/trainer.py", 3800, "training_step", "loss = self.compute_loss(model, inputs)")
LOSS = (f"{SITE}/transformers/trainer.py", 3900, "compute_loss", "outputs = model(**inputs)")
MLP = (f"{SITE}/transformers/models/llama/modeling_llama.py", 150, "forward", "self.up_proj(x)")
PEFT = (f"{SITE}/peft/peft_model.py", 1700, "forward", "return self.base_model(")
LOADING = (f"{SITE}/transformers/modeling_utils.py", 4000, "from_pretrained", "cls._load_pretrained_model(")
IN_A_LAYER = [MAIN, TRAINER, LOSS, CALL, MLP, CALL, LINEAR]
FULL_24 = message("20.00 MiB", "23.00 GiB", "0.10 GiB", "5.00 MiB").replace("79.00", "23.60")
FULL_79 = message("20.00 MiB", "78.00 GiB", "0.10 GiB", "5.00 MiB")
COUNTED = "Number of trainable parameters = 8,030,261,248\n"


def full(request, allocated="70.00 GiB"):
    return message(request, allocated, "0.10 GiB", "5.00 MiB").replace(
        "79.00", f"{float(allocated.split()[0]) + 1:.2f}"
    )


@pytest.mark.parametrize(
    ("stated", "frames", "error", "cause"),
    [
        # 8 bytes for each of 8B weights are 60 GiB.
        (PRINTED_MODEL, IN_A_LAYER, FULL_24, "model_state"),
        ("--model_name_or_path org/Model-8B\n", IN_A_LAYER, FULL_24, "model_state"),
        (COUNTED, [MAIN, BACKWARD], FULL_24, "model_state"),
        (COUNTED, [MAIN, BACKWARD], FULL_79, "undetermined"),
        (COUNTED + "torch_dtype=float32\n", [MAIN, BACKWARD], FULL_79, "model_state"),
        # None of these is known to hold all of that state.
        (PRINTED_MODEL, [MAIN, BACKWARD], FULL_24, "undetermined"),
        (PRINTED_MODEL, [*IN_A_LAYER[:3], PEFT, *IN_A_LAYER[3:]], FULL_24, "undetermined"),
        (COUNTED + "--deepspeed ds.json\n", [MAIN, BACKWARD], FULL_24, "undetermined"),
        (COUNTED + "--fsdp full_shard --num_processes 8\n", [MAIN, BACKWARD], FULL_24, "undetermined"),
        (COUNTED + "device_map=auto\n", [MAIN, BACKWARD], FULL_24, "undetermined"),
        (COUNTED + bar(1, 9) + "\n", [MAIN, BACKWARD], FULL_24, "undetermined"),
        (COUNTED + "--fsdp full_shard --num_processes 2\n", [MAIN, BACKWARD], FULL_24, "model_state"),
        # Adapters on 4-bit weights take under 20 GiB.
        (PRINTED_MODEL + "adapter: qlora\n", [MAIN, BACKWARD], FULL_79, "activations"),
        (PRINTED_MODEL + "adapter: qlora\nrl: dpo --stage dpo\n", [MAIN, BACKWARD], FULL_79, "undetermined"),
        # It is a flat copy of a model where all that is held is a multiple of the request.
        ("", [MAIN, BACKWARD], full("20.00 GiB", "60.01 GiB"), "model_state"),
        ("", [MAIN, BACKWARD], full("20.00 GiB", "66.00 GiB"), "large_allocation"),
    ],
)
def test_the_models_state_is_set_against_the_gpu(tmp_path, stated, frames, error, cause):
    assert verdict(tmp_path, stated + traceback(frames, error))["cause"] == cause


def test_state_that_cannot_fit_goes_before_the_logits(tmp_path):
    head = ("/job/net.py", 24, "forward", "logits = self.lm_head(hidden)")
    error = message("3.91 GiB", "20.00 GiB", "0.10 GiB", "3.00 GiB").replace("79.00", "23.60")
    oom = verdict(tmp_path, COUNTED + traceback([MAIN, CALL, head], error))
    assert (oom["cause"], oom["culprit"]) == ("model_state", None)


SHAPE = "--per_device_train_batch_size 2 --max_length 8192\n"


@pytest.mark.parametrize(
    ("stated", "request_size", "culprit", "words"),
    [
        (PRINTED_MODEL + SHAPE, "7.83 GiB", "logits", "2 x 8,192 x 128,256 x 4 bytes"),
        (PRINTED_MODEL + SHAPE, "16.00 GiB", "attention_scores", "2 x 32 x 8,192 x 8,192 x 4 bytes"),
        (PRINTED_MODEL, "2.94 GiB", "logits", "6,144 x 128,256 x 4 bytes"),
        # No activation of 16,384 tokens is this large, so it is the logits of a shorter batch.
        (PRINTED_MODEL + SHAPE, "3.30 GiB", "logits", "6,907 x 128,256 x 4 bytes"),
        (PRINTED_MODEL + SHAPE + "--attn_implementation eager\n", "3.30 GiB", None, "wanted"),
        (PRINTED_MODEL, "3.30 GiB", None, "wanted"),
        # The embedding's gradient has the size of 4,096 tokens' logits.
        (PRINTED_MODEL, "1.96 GiB", None, "wanted"),
        ("", "9.27 GiB", "logits", "16,384 x 151,936 x 4 bytes"),
        ("", "4.00 GiB", None, "wanted"),
    ],
)
def test_the_request_is_factored_into_the_jobs_dimensions(tmp_path, stated, request_size, culprit, words):
    text = stated + traceback([MAIN, BACKWARD], full(request_size))
    assert verdict(tmp_path, text)["culprit"] == culprit
    assert words in found(tmp_path, text)["out-of-memory"]["evidence"]


@pytest.mark.parametrize(("held", "culprit"), [("13.20 GiB", "stale_model"), ("5.00 GiB", "weights")])
def test_more_is_held_than_the_model_that_is_loading_could_take(tmp_path, held, culprit):
    text = "--model_name_or_path org/m-7b --load_in_4bit\n" + traceback([MAIN, LOADING], full("1.00 GiB", held))
    assert verdict(tmp_path, text)["culprit"] == culprit


@pytest.mark.parametrize(("steps", "cause"), [("", "activations"), (bar(1, 50) + "\n", "fragmentation")])
def test_cache_that_barely_covers_the_request_is_the_cause_only_in_a_settled_job(tmp_path, steps, cause):
    text = steps + traceback(FORWARD, message("8.00 GiB", "66.00 GiB", "10.00 GiB", "2.00 GiB"))
    assert verdict(tmp_path, text)["cause"] == cause
    assert "expandable_segments:True" in found(tmp_path, text)["out-of-memory"]["fix"]


@pytest.mark.parametrize(("others", "cause"), [(12, "activations"), (40, "other_process")])
def test_other_processes_are_the_cause_only_if_they_hold_much(tmp_path, others, cause):
    listed = f"Process 7 has {others}.00 GiB memory in use, and this process has {78 - others}.00 GiB memory in use. Of"
    text = traceback(
        FORWARD, message("4.00 GiB", f"{77 - others}.00 GiB", "0.10 GiB", "1.00 GiB").replace("Of", listed)
    )
    assert verdict(tmp_path, text)["cause"] == cause
    assert "stop process 7" in found(tmp_path, text)["out-of-memory"]["fix"]


LOGITS = traceback([MAIN, BACKWARD], full("7.83 GiB"))
STATE = COUNTED + traceback([MAIN, BACKWARD], FULL_24)


@pytest.mark.parametrize(
    ("text", "already", "advice"),
    [
        (PRINTED_MODEL + SHAPE + LOGITS, "--use_liger_kernel", "fused cross-entropy"),
        (traceback([MAIN, BACKWARD], FULL_79), "--gradient_checkpointing", "activation checkpointing"),
        (traceback([MAIN, BACKWARD], FULL_79), "--per_device_train_batch_size 1", "lower the micro-batch"),
        (FULL_79, "--batch_size 1", "batch size"),
        (STATE, "--optim paged_adamw_8bit", "8-bit optimizer"),
        (traceback([MAIN, LOADING], FULL_79), "--load_in_8bit", "uantise"),
        (traceback([MAIN, LOADING], FULL_79), "--torch_dtype bfloat16", "16 bits"),
    ],
)
def test_what_the_job_does_already_is_not_advised(tmp_path, text, already, advice):
    assert advice in found(tmp_path, text)["out-of-memory"]["fix"]
    assert advice not in found(tmp_path, f"python train.py {already}\n{text}")["out-of-memory"]["fix"]


@pytest.mark.parametrize(
    ("mark", "words"),
    [
        ("-------------------- end of arguments ---------------------", "--cross-entropy-loss-fusion"),
        ("[INFO|2026-01-01 10:00:00] llamafactory.model.loader:143 >> ready", "enable_liger_kernel: true"),
        ("[INFO:swift] ready", "--use_liger_kernel true"),
        ("[2026-01-01 10:00:00,000] [INFO] [axolotl.train] ready", "chunked_cross_entropy: true"),
    ],
)
def test_a_fix_is_spelled_for_the_framework_that_printed_the_log(tmp_path, mark, words):
    assert words in found(tmp_path, f"{mark}\n{PRINTED_MODEL}{SHAPE}{LOGITS}")["out-of-memory"]["fix"]


@pytest.mark.parametrize(
    ("stated", "command"),
    [(PRINTED_MODEL + SHAPE, "plan capture"), ("--model org/m-7b " + SHAPE, "plan org/m-7b capture"), (SHAPE, None)],
)
def test_a_plan_is_offered_where_the_log_states_enough(tmp_path, stated, command):
    fixes = found(tmp_path, stated + LOGITS)["out-of-memory"]["fix"]
    assert fixes.endswith(command) if command else "tracekit plan" not in fixes


def test_a_gpu_with_room_is_not_filled_by_the_weights(tmp_path):
    text = traceback([MAIN, LOADING], message("12.00 MiB", "0 bytes", "0 bytes", "78.00 GiB"))
    assert verdict(tmp_path, text)["culprit"] is None
    assert "the GPU is not full" in found(tmp_path, text)["out-of-memory"]["title"]


def test_what_pytorch_does_not_hold_may_be_tensorflows(tmp_path):
    started = "I tensorflow/core/common_runtime/gpu/gpu_device.cc:1402] Created TensorFlow device\n"
    finding = found(tmp_path, started + message("20.00 MiB", "1.00 GiB", "0 bytes", "0 bytes"))["out-of-memory"]
    assert "other processes or libraries hold 78.00 GiB" in finding["title"]
    assert "TF_FORCE_GPU_ALLOW_GROWTH" in finding["fix"].splitlines()[0]


def test_a_loaders_worker_that_is_killed_asks_for_fewer(tmp_path):
    finding = found(tmp_path, "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.")["host-oom-kill"]
    assert "num_workers" in finding["fix"].splitlines()[0]


def test_a_ranks_huge_gradient_may_be_a_strategys_flat_buffer(tmp_path):
    lines = traceback([MAIN, BACKWARD], full("20.00 GiB", "66.00 GiB")).splitlines(keepends=True)
    assert verdict(tmp_path, "".join(f"[rank0]: {line}" for line in lines))["cause"] == "undetermined"
