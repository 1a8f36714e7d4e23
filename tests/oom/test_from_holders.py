"""The culprits that need a recording. Each is tested where it holds, and on a look-alike that its fix would harm."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracekit
from tests.builders import BACKWARD, GIB, MIB, STEP, findings, notes, stack
from tests.oom.jobs import LAYERS, LINEAR, Job, in_model, main
from tests.oom.walks import Walked, line, operand, statement

IN_A_LAYER = in_model(1, LINEAR)
APPENDING = [line(62, "kept.append(output)")]


def keeping(steps=6, each=GIB, backward=True):
    """Returns a job that has kept a block from each of its steps, and those blocks."""
    job, kept = Walked().with_model(), []
    for _ in range(steps):
        saved = job.forward(saves=backward)
        kept.append(job.alloc(each, in_model(9)))
        if backward:
            job.update(job.backward(saved))
        else:
            job.free(saved[0], main(61))
    job.forward()
    return job, kept


def fail_keeping(folder, path, block=None, backward=True, failure=None, **holder):
    job, kept = keeping(backward=backward)
    job.hold(path, kept, block, added_at=APPENDING, **holder)
    if path == "total.grad_fn":
        job.hold("total", [job.alloc(4, main(62))], {"shape": []})
    return job.fail(folder, IN_A_LAYER, 10 * MIB, **(failure or {}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "block", "holder", "fix"),
    [
        ("kept[*]", None, {}, "keep kept off the GPU"),
        ("kept[*]", {"shape": [8], "used_bytes": 32}, {}, "add .clone()"),
        ("mask_for[*]", None, {"is_cache": True}, "let the cache mask_for keep only"),
        ("total.grad_fn", None, {}, "or .item() for a number"),
        ("state.grad_fn", None, {}, "give state tensors without their graphs: add .detach()"),
    ],
)
def test_a_variable_that_grows_is_named_with_the_line_that_adds_to_it(tmp_path, path, block, holder, fix):
    failure = fail_keeping(tmp_path, path, block, **holder)
    assert (failure.oom["cause"], failure.oom["culprit"], failure.oom["inferred"]) == ("leak", "kept_outputs", False)
    assert fix in failure.first_fix
    assert "at train.py:62: kept.append(output)" in failure.first_fix
    largest = failure.oom["holders"][0]
    assert (largest["path"], largest["bytes"], largest["bytes_per_pass"]) == (path, 6 * GIB, GIB)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "fix"), [("total.grad_fn", "call backward() on each"), ("state.grad_fn", "checkpoint(stretch")]
)
@pytest.mark.parametrize("sign", ["the source", "no backward yet"])
def test_a_graph_that_may_be_trained_on_is_never_detached(tmp_path, path, fix, sign):
    if sign == "the source":
        failure = fail_keeping(tmp_path, path, backward_at=line(70, "total.backward()"))
    else:
        failure = fail_keeping(tmp_path, path, backward=False)
    assert fix in failure.first_fix
    assert "detach" not in failure.finding["fix"]
    assert failure.oom["fixes"][0]["fits"] is None


def test_a_retained_graph_is_cut(tmp_path):
    failure = fail_keeping(tmp_path, "hidden.grad_fn", backward_at=line(70, "loss.backward(retain_graph=True)"))
    assert (
        "drop retain_graph=True, and carry hidden into the next step without its graph, at train.py:70"
        in failure.first_fix
    )


def test_no_fit_is_promised_where_another_reference_keeps_the_same_tensors(tmp_path):
    failure = fail_keeping(tmp_path, "kept[*]", {"is_shared": True}, also="logger.history")
    assert "logger.history refers to most of the same tensors" in failure.finding["evidence"]
    assert failure.oom["fixes"][0]["fits"] is None
    assert failure.oom["holders"][0]["shared_bytes"] == 6 * GIB


def test_garbage_is_collected(tmp_path):
    failure = fail_keeping(tmp_path, "(garbage Node).output", reach="garbage", cycle="(garbage Node).parent.child")
    assert "6.00 GiB is garbage" in failure.finding["title"]
    assert "(garbage Node).parent.child" in failure.finding["evidence"]
    assert failure.first_fix.endswith(": gc.collect()")


@pytest.mark.parametrize(
    ("variable", "path", "added_at", "fix"),
    [
        ("errors", "errors[*]", APPENDING, "give errors the error's text"),
        ("error", "error", [], "leave the except block"),
        ("sys.last_value", "sys.last_value", [], "put another error in its place"),
    ],
)
def test_a_caught_error_keeps_its_frames(tmp_path, variable, path, added_at, fix):
    job = Walked().with_model()
    held = f"{path}.__traceback__.f_locals['x']"
    job.hold(held, job.forward(size=GIB), variable=variable, is_in_traceback=True, added_at=added_at)
    assert job.fail(tmp_path, IN_A_LAYER, GIB).first_fix.startswith(fix)


def test_a_variable_that_is_never_read_again_is_deleted(tmp_path):
    job = Walked().with_model()
    job.hold("raw", [job.alloc(8 * GIB, main(5))], {"is_unused": True}, unused_variables=["raw", "view"])
    failure = job.fail(tmp_path, IN_A_LAYER, MIB, statement("train()", line=77))
    assert "before train.py:77: del raw, view" in failure.first_fix


def test_data_that_is_in_use_is_moved_and_not_deleted(tmp_path):
    job = Walked().with_model()
    job.hold("images", [job.alloc(8 * GIB, main(5))])
    job.forward()
    assert job.fail(tmp_path, IN_A_LAYER, MIB).first_fix.startswith("keep images on the host")


def fail_in_a_first_pass(folder, block=None, model=None, **failure):
    job = Walked().with_model(**model or {})
    job.hold("x.grad_fn", job.forward(size=GIB), block, is_in_model=True)
    job.walk["inputs"] = [operand("input", 64, 3, 32, 32)]
    return job.fail(folder, IN_A_LAYER, GIB, statement("logits = model(images)"), **failure)


def test_no_grad_is_for_a_model_in_eval_mode_that_no_backward_follows(tmp_path):
    failure = fail_in_a_first_pass(tmp_path, model={"training": False}, backward_follows=False)
    assert re.match(r"run the call at train.py:60 .*: with torch.no_grad\(\):", failure.first_fix)


def test_no_grad_is_conditional_for_a_model_in_training_mode(tmp_path):
    failure = fail_in_a_first_pass(tmp_path, backward_follows=False)
    assert failure.first_fix.startswith("if no gradient has to pass")
    assert not failure.oom["fixes"][0]["fits"]


@pytest.mark.parametrize("follows", [True, None])
def test_a_pass_that_may_be_trained_on_gets_a_smaller_batch_and_never_no_grad(tmp_path, follows):
    failure = fail_in_a_first_pass(tmp_path, model={"training": False}, backward_follows=follows)
    assert "micro-batch" in failure.first_fix
    assert "no_grad" not in failure.finding["fix"]
    assert "input [64, 3, 32, 32]" in failure.finding["evidence"]


@pytest.mark.parametrize("training", [False, True])
def test_checkpointing_that_eval_mode_turns_off(tmp_path, training):
    failure = fail_in_a_first_pass(tmp_path, model={"training": training, "checkpointing": True})
    assert (": model.train()" in failure.first_fix) != training


@pytest.mark.parametrize("trains_nothing", [True, False])
def test_a_teacher_is_frozen_only_if_no_trained_weight_lies_behind_its_graph(tmp_path, trains_nothing):
    job = Walked().with_model().with_model("teacher", "unstepped", line=11)
    job.hold("x.grad_fn", job.forward(size=GIB), {"trains_nothing": trains_nothing}, is_in_model=True)
    assert job.fail(tmp_path, IN_A_LAYER, GIB).first_fix.startswith("freeze teacher") == trains_nothing


@pytest.mark.parametrize(("trained", "idle"), [("model", "model.encoder"), ("model.head", "model")])
def test_a_module_that_may_have_trained_weights_is_not_frozen_whole(tmp_path, trained, idle):
    job = Walked().with_model(trained).with_model(idle, "unstepped", line=11)
    job.hold("x.grad_fn", job.forward(size=GIB), {"trains_nothing": True}, is_in_model=True)
    assert "that the optimizer was not given" in job.fail(tmp_path, IN_A_LAYER, GIB).first_fix


def test_a_small_needless_graph_is_not_blamed_for_a_huge_request(tmp_path):
    job = Walked().with_model(training=False)
    job.hold("x.grad_fn", job.forward(size=MIB), is_in_model=True)
    failure = job.fail(tmp_path, IN_A_LAYER, 50 * GIB, backward_follows=False)
    assert failure.oom["culprit"] != "unused_graph"


@pytest.mark.parametrize(("layer", "fix"), [("Linear", "make model.big.weight smaller"), ("Embedding", "sparse=True")])
def test_one_huge_weight(tmp_path, layer, fix):
    job = Walked().with_model()
    block = {"path": "model.big.weight", "layer": layer, "shape": [1 << 20, 1024], "dtype": "float32"}
    job.hold("model.parameters()[*]", [job.alloc(4 * GIB, main(10, LINEAR))], block, holds="weights", role="trained")
    job.backward(job.forward())
    failure = job.fail(tmp_path, STEP, 4 * GIB)
    assert "model.big.weight, is float32 [1048576, 1024]" in failure.finding["title"]
    assert fix in failure.first_fix


@pytest.mark.slow
@pytest.mark.parametrize(("pieces", "is_offered"), [(40, True), (1, False)])
def test_adafactor_is_offered_only_if_its_copies_of_the_largest_weight_have_room(tmp_path, pieces, is_offered):
    job = Job()
    sizes = [4 * GIB // pieces] * pieces
    for size in sizes:
        job.alloc(size, main(10, "~/torch/nn/modules/module.py:_apply"))
    saved = job.forward(size=MIB)
    for size in sizes:
        job.alloc(size, BACKWARD)
    for block in saved:
        job.free(block, BACKWARD)
    job.alloc(2 * GIB, stack("~/torch/optim/adam.py:_init_group") + STEP)
    fixes = job.fail(tmp_path, stack("~/torch/optim/adam.py:_init_group") + STEP, GIB // 10).finding["fix"]
    assert "LoRA" in fixes
    assert ("Adafactor" in fixes) == is_offered


N = 1 << 16
WEIGHT = operand("weight", 4096, 512, is_weight=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failing", "shape", "fix"),
    [
        (statement("e = y - p", operand("y", N), operand("p", N, 1)), [N, N], "reshape p to [65536]"),
        (statement("e = a - b", operand("a", 1, N), operand("b", N, 1)), [N, N], "in pieces"),
        (statement("s = a @ b.T", operand("a", N, 64), operand("b", N // 2, 64)), [N, N // 2], "in pieces"),
        (statement("d = a[:, None] - a", operand("a", 8192, 64)), [8192, 8192, 64], "in pieces"),
        (statement("a = zeros(n, n)", operand("zeros", N, N, is_new=True)), [N, N], "sparse"),
        (
            statement("a = zeros(n, 4, 84)", operand("zeros", N * 99, 4, 84, is_new=True)),
            [N * 99, 4, 84],
            "on the host",
        ),
        (statement("u, s, v = svd(m)", operand("m", N, 240)), [N, N], "reduced or a sparse result"),
        (statement("a = x.to(device)", operand("x", N, 9999)), [N, 9999], "on the host"),
        (statement("y = linear(x, weight)", operand("x", 9, N, 512), WEIGHT), [9, N, 4096], "in pieces"),
    ],
)
def test_a_large_request_gets_its_shape(tmp_path, failing, shape, fix):
    size = 4
    for side in shape:
        size *= side
    failure = Walked().with_model(is_running=False).fail(tmp_path, main(60), size, failing, grad_enabled=False)
    assert (failure.oom["request_shape"], failure.oom["request_dtype"]) == (shape, "float32")
    assert failure.oom["statement"] == {"site": "train.py:60", "text": failing["text"]}
    assert fix in failure.first_fix


def test_pieces_that_are_trained_on_are_checkpointed(tmp_path):
    failing = statement("s = a @ b.T", operand("a", N, 64), operand("b", N, 64))
    assert "checkpoint(piece" in Walked().with_model().fail(tmp_path, main(60), 4 * N * N, failing).first_fix


@pytest.mark.parametrize(("text", "culprit"), [("s = q @ k.mT", "attention_scores"), ("d = q[:, None] - k", None)])
def test_attention_is_known_by_its_statement_and_its_shape(tmp_path, text, culprit):
    job = Walked().with_model()
    job.walk["inputs"] = [operand("input", 8, 4096)]
    failing = statement(text, operand("q", 8, 8, 4096, 32), operand("k", 8, 8, 4096, 32))
    assert job.fail(tmp_path, in_model(3), 4 * GIB, failing).oom["culprit"] == culprit


@pytest.mark.parametrize(("batch", "fix"), [(1, "windows or tiles"), (2, "fewer samples")])
def test_a_batch_of_one_is_not_made_smaller(tmp_path, batch, fix):
    job = Walked().with_model(training=False)
    job.walk["inputs"] = [operand("input", batch, 1, 512, 512, 512)]
    job.hold("x", job.forward(size=4 * GIB, saves=False), is_in_model=True)
    failure = job.fail(tmp_path, IN_A_LAYER, 4 * GIB, grad_enabled=False, backward_follows=False)
    assert failure.oom["during"] == "evaluation"
    assert fix in failure.first_fix


def test_a_longer_batch_is_measured_by_its_lines_though_it_makes_a_block_more(tmp_path):
    job = Walked().with_model()
    job.train(3)
    job.free(job.alloc(MIB, main(59)), main(59))
    job.alloc(MIB, in_model(20))  # Only this batch needs a mask.
    for number in (1, 2):
        job.alloc(200 * MIB, in_model(number, LINEAR))
    failure = job.fail(tmp_path, in_model(3, LINEAR), 200 * MIB)
    assert "this batch is 20.0x" in failure.finding["title"]
    assert failure.oom["need"]["bytes"] >= LAYERS * 6 * 200 * MIB


def test_a_size_that_no_operand_explains_gets_no_shape(tmp_path):
    failing = statement("y = f(x)", operand("x", 4096, 4096))
    failure = Walked().with_model(is_running=False).fail(tmp_path, main(60), 7 * GIB, failing)
    assert failure.oom["request_shape"] is None
    assert "at a time" not in failure.first_fix


def test_the_statement_of_an_earlier_failure_is_not_taken_for_this_one(tmp_path):
    job = Walked().with_model()
    failure = job.fail(tmp_path, main(60), GIB, statement("a = old()"), time_ns=10**12)
    assert failure.oom["statement"] is None
    assert failure.oom["holders"][0]["path"] == "model.parameters()[*]"


@pytest.mark.slow
@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 99), st.integers(0, 60)), min_size=1, max_size=70))
def test_the_holders_sum_to_the_live_bytes(tmp_path_factory, blocks):
    job = Walked()
    job.hold("first", [job.alloc(100 * GIB)])
    for size, name in blocks:
        address = job.alloc(size * MIB)
        if name:  # The others have no holder.
            job.hold(f"v{name}", [address])
    holders = job.fail(tmp_path_factory.mktemp("run"), main(60), MIB).oom["holders"]
    assert sum(holder["bytes"] for holder in holders) == 100 * GIB + MIB * sum(size for size, _ in blocks)
    assert sum(holder["count"] for holder in holders) == 1 + len(blocks)
    assert [holder["bytes"] for holder in holders] == sorted((holder["bytes"] for holder in holders), reverse=True)


def test_a_healthy_run_names_what_grows_in_the_finding_the_tables_and_a_diff(tmp_path):
    steady = Walked().with_model()
    steady.train(6)
    job, kept = keeping()
    job.hold("kept[*]", kept, {"shape": [256, 1 << 20], "dtype": "float32"}, added_at=APPENDING, function="train")
    analysis = tracekit.analyze(job.write(tmp_path / "b"))
    finding = findings(analysis)["memory-growth"]
    assert "kept keeps more and more tensors" in finding["title"]
    assert "train.py:62: kept.append(output)" in finding["fix"]
    row = ("kept[*]", 6 * GIB, 6, "[256, 1048576]", "float32", "train")
    assert analysis.holders.select("path", "bytes", "count", "shape", "dtype", "function").row(0) == row
    named = analysis.allocations.filter(holder="kept[*]")
    assert named.select("address", "shape", "dtype").rows() == [(one, "[256, 1048576]", "float32") for one in kept]
    change = tracekit.diff(steady.write(tmp_path / "a"), analysis)
    assert change.holders.rows() == [("kept[*]", 0, 6 * GIB, 6 * GIB)]
    assert change.to_dict()["memory"]["by_holder"] == [{"path": "kept[*]", "delta_bytes": 6 * GIB}]
    assert "kept[*]" in str(change)


def test_with_no_known_cause_the_largest_holder_is_named_and_no_recording_is_asked_for(tmp_path):
    job = Walked()
    job.hold("library.pool[*]", [job.alloc(GIB, main(number)) for number in range(9)], is_users=False)
    failure = job.fail(tmp_path, main(60), MIB)
    assert failure.oom["cause"] == "undetermined"
    assert failure.first_fix.startswith("see whether library.pool[*]")
    assert "tracekit record" not in failure.finding["fix"]


def test_a_walk_that_stopped_early_says_so(tmp_path):
    job = Walked().with_model()
    analysis = tracekit.analyze(job.write(tmp_path, stopped_by="seconds", objects=7))
    assert "limit on seconds, after 7 objects" in notes(analysis)


def test_a_walks_text_is_masked_and_stays_text(tmp_path):
    job = Walked()
    job.hold("kept\x1b[2J", [job.alloc(GIB)])
    screen = str(job.fail(tmp_path, main(60), MIB, statement("f(token='hf_" + "a1" * 15 + "')")).analysis)
    assert "\x1b" not in screen
    assert "f(token='***')" in screen


def test_a_block_of_a_holder_that_is_not_listed_is_refused(tmp_path):
    job = Walked().with_model()
    job.walk["holders"].clear()
    job.write(tmp_path)
    assert json.loads((tmp_path / "rank0.tracekit.json").read_text())["walks"][0]["blocks"]
    with pytest.raises(tracekit.TracekitError, match="holder is not listed"):
        tracekit.analyze(tmp_path / "rank0.tracekit.json")
