"""The line that a fix gives in place of the one that stores a tensor."""

import pytest
import torch

import tracekit
from tests.builders import DEMO, FIXTURES
from tracekit.oom.from_holders.storing_line import split_after_tensor


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("kept.append(loss)", "kept.append(loss.detach())"),
        ("kept.append(loss[0].float())", "kept.append(loss[0].float().detach())"),
        ("kept[0] += loss * 4", "kept[0] += (loss * 4).detach()"),
        ("kept[0] = kept[0] + loss", "kept[0] = (kept[0] + loss).detach()"),
    ],
)
def test_the_new_line_stores_the_same_value_without_its_graph(line, expected):
    assert ".detach()".join(split_after_tensor(line, {"loss"})) == expected
    loss, before, after = torch.ones(2, requires_grad=True) * 3, [0], [0]
    exec(line, {"kept": before, "loss": loss})
    exec(expected, {"kept": after, "loss": loss})
    assert (before[-1].requires_grad, after[-1].requires_grad) == (True, False)
    assert torch.equal(before[-1], after[-1])


@pytest.mark.parametrize(
    "line",
    [
        "kept.append(outputs)",
        "kept.append((loss, step))",
        "kept.append({'loss': loss})",
        "kept.append(loss.max(dim=0))",
        "kept.extend(*loss)",
        "meter.update(loss, weight)",
        "meter.update(loss, weight=weight)",
        "kept[0] = loss = loss * 2",
        "for loss in kept:",
        "kept.append(loss + a_name_that_was_cut_sh...",
        "",
    ],
)
def test_no_line_is_given_unless_one_sure_tensor_is_stored(line):
    assert split_after_tensor(line, {"loss"}) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "code"),
    [
        (DEMO, "ssim_meter.update(score.detach())"),
        (FIXTURES / "walked-views", "vectors.append(cls.clone())"),
    ],
)
def test_a_recording_shows_which_variables_are_tensors(folder, code):
    (edit,) = tracekit.analyze(folder).to_dict()["devices"][0]["oom"]["fixes"][0]["edits"]
    assert edit["code"] == code
