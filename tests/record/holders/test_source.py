"""What the recorder reads from a job's source. The line marked `# here` is the one that is running."""

import textwrap

import pytest

from tracekit.record.holders.source import Sources, is_read_again, text_of


def written(tmp_path, source):
    source = textwrap.dedent(source)
    (tmp_path / "job.py").write_text(source)
    lines = source.splitlines()
    return str(tmp_path / "job.py"), next((n for n, line in enumerate(lines, 1) if "# here" in line), None)


@pytest.mark.parametrize(
    ("source", "is_read"),
    [
        ("x = 1\nf()  # here\ng()", False),
        ("x = 1\nf(x)  # here", True),
        ("x = 1\nf()  # here\nif a:\n    g(x)", True),
        ("x = 1\nf()  # here\nx = 2\ng(x)", False),
        ("x = 1\nf()  # here\nif a:\n    x = 2\ng(x)", True),
        ("x = 1\nf()  # here\nx += 1", True),
        ("x = 1\nf()  # here\ndel x", True),
        ("x = 1\nf()  # here\nsave(locals())", True),
        ("for i in a:\n    g(x)\n    f()  # here", True),
        ("for i in a:\n    x = 1\n    g(x)\n    f()  # here", False),
        ("for i in a:\n    x = 1\n    f()  # here\ng(x)", True),
        ("for i in a:\n    f()  # here\n    if b:\n        break\n    x = 1\ng(x)", True),
        ("for i in a:\n    x = f()  # here\n    g(x)", False),
        ("while x:\n    f()  # here", True),
        ("try:\n    f()  # here\nexcept E:\n    g(x)", True),
        ("def a():\n    f()  # here\ndef b():\n    g(x)", False),
    ],
)
def test_a_variable_is_dead_only_if_no_way_onward_reads_it(tmp_path, source, is_read):
    assert is_read_again(Sources().locate(*written(tmp_path, source)), "x") == is_read


METER = """
class Meter:
    def update(self, value):
        self.total += value
    def load(self, key):
        self.cache[key] = make(key)
def train():
    for batch in data:
        kept.append(step(batch))
        meter.update(loss.item())
        other.update(score)
        other.load(3)
        out, hidden = model(batch, hidden)
        history.setdefault("a", []).append(out)
def evaluate():
    kept.append(1)
"""


@pytest.mark.parametrize(
    ("names", "function", "lines"),
    [
        (["kept"], "train", ["kept.append(step(batch))"]),
        (["kept"], None, ["kept.append(step(batch))", "kept.append(1)"]),
        (["other", "total"], "train", ["other.update(score)"]),
        (["other", "cache"], "train", ["self.cache[key] = make(key)"]),
        (["hidden"], "train", ["out, hidden = model(batch, hidden)"]),
        (["history"], "train", ["history.setdefault('a', []).append(out)"]),
        (["out"], "train", []),
    ],
)
def test_the_line_that_adds_to_a_holder(tmp_path, names, function, lines):
    file, _ = written(tmp_path, METER)
    found = [line.text for line in Sources().lines_that_add([file], names, function)]
    assert [text.replace("(out, hidden)", "out, hidden") for text in found] == lines  # Python 3.10 adds the brackets.


@pytest.mark.parametrize(
    ("source", "flows"),
    [
        ("kept.append(x)\nloss = torch.stack(kept).sum()\n(loss / 2).backward()", True),
        ("for one in kept:\n    total = total + one\nscaler.scale(total).backward()", True),
        ("loss.backward()\nkept += loss\nloss = kept / n", False),
        ("weight = kept.detach()\n(weight * loss).backward()", False),
        ("def a():\n    loss = kept\ndef b():\n    loss.backward()", False),
    ],
)
def test_whether_a_holder_flows_into_backward(tmp_path, source, flows):
    file, _ = written(tmp_path, source)
    assert (Sources().backward_of([file], "kept") is not None) == flows


def test_a_statement_is_stored_on_one_line_without_comments_or_secrets(tmp_path):
    file, line = written(tmp_path, "x = load(  # my note\n    name,  # here\n    password='hunter2',\n)")
    assert text_of(Sources().locate(file, line)[0].statement) == "x = load(name, password='***')"


def test_a_file_that_has_changed_into_nonsense_has_no_statements(tmp_path):
    assert Sources().locate(*written(tmp_path, "def (  # here")) == []
