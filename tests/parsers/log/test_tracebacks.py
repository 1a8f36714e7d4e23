"""One failure gives the same frames however it is printed."""

import io
import random
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console
from rich.traceback import Frame, Stack, Trace, Traceback

from tests.builders import FIXTURES
from tests.files import parse
from tests.log_texts import CALL, HEAD, LINEAR, MAIN, SITE, TO_THE_LOGITS, bar, message, traceback, verdict
from tests.parsers.log.test_oom_messages import PREFIXES
from tracekit.parsers.log.reader import read_log

PLACES = [("linear.py", 125), ("module.py", 1790), ("net.py", 24), ("module.py", 1790), ("train.py", 40)]
CODE = tuple(code for *_, code in reversed(TO_THE_LOGITS))


def places(one):
    return [(frame.file.rpartition("/")[2], frame.line) for frame in one.traceback[1]]


@pytest.mark.parametrize(
    "prefix",
    [
        *PREFIXES,
        "[rank0]:[rank8]: ",
        "(VllmWorker rank=0 pid=7) ERROR 01-11 15:51:18 [core.py:390] ",
        "trainer_1  | ",
        "[pod/train-0/main] ",
    ],
)
def test_under_any_prefix(tmp_path, prefix):
    log = parse(tmp_path, bar(1, 5) + traceback(TO_THE_LOGITS, message(), prefix))
    (one,) = log.messages
    assert (log.error, log.is_cut_short) == (None, False)
    assert (places(one), one.code) == (PLACES, CODE)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text.partition("\n")[2],
        lambda text: "\n".join(line.strip() for line in text.splitlines()),
        lambda text: text.replace("\n", "\n\n"),
        lambda text: text.replace("(hidden)\n", "(hidden)\n             ^^^^^^^^^^^^^^^^^^^^\n"),
    ],
    ids=["no header", "no indentation", "blank lines", "carets"],
)
def test_as_people_paste_it(tmp_path, damage):
    (one,) = parse(tmp_path, damage(traceback(TO_THE_LOGITS, message()))).messages
    assert (places(one), one.code) == (PLACES, CODE)


@pytest.mark.parametrize(
    "heading",
    [
        "File {file}:{line}, in Net.{name}(self, x)",
        "{file} in {name}(self, x)",
        "[{file}](https://localhost:8080/#) in {name}(self, x)",
        "\x1b[0;32m{file}\x1b[0m in \x1b[0;36m{name}\x1b[0;34m(self, x)\x1b[0m",
    ],
    ids=["ipython-8", "ipython-7", "colab", "coloured"],
)
@pytest.mark.parametrize(
    "cell", ["Cell In[3], line 40", "<ipython-input-3-ab12> in <cell line: 40>()", "Input In [3], in <cell line: 40>()"]
)
def test_a_notebooks(tmp_path, heading, cell):
    text = f"{'-' * 75}\nOutOfMemoryError      Traceback (most recent call last)\n{cell}\n---> 40 train()\n\n"
    for file, line, name, code in TO_THE_LOGITS[1:]:
        text += heading.format(file=file, line=line, name=name)
        text += f'\n    {line - 1} raise ValueError("KeyError: no")\n--> {line}     {code}\n    {line + 1} pass\n\n'
    log = parse(tmp_path, text + message().removeprefix("torch."))
    (one,) = log.messages
    assert (log.error, log.is_cut_short) == (None, False)
    assert (places(one)[:-1], one.code, one.traceback.call(1)[-3:]) == (PLACES[:-1], CODE, ":40")


@pytest.mark.slow
@pytest.mark.parametrize("width", range(70, 130, 7))
@pytest.mark.parametrize("colours", [None, "standard"])
def test_richs_box_at_any_width(tmp_path, width, colours):
    frames = []
    for file, line, name, code in TO_THE_LOGITS:
        path = tmp_path / file.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("pass\n" * (line - 1) + code + "\npass\n")
        frames.append(Frame(str(path), line, name))
    console = Console(file=io.StringIO(), width=width, color_system=colours, force_terminal=bool(colours))
    name, _, text = message().partition(": ")
    console.print(Traceback(Trace([Stack(name, text, frames=frames)]), width=None))
    log = parse(tmp_path, console.file.getvalue())
    (one,) = log.messages
    assert (log.error, log.is_cut_short) == (None, False)
    assert (places(one), one.code, one.cached) == (PLACES, CODE, 1 << 30)
    assert [frame.name for frame in one.traceback[1]] == [name for _, _, name, _ in reversed(TO_THE_LOGITS)]


def shuffled(texts, seed):
    queues, chance, lines = [text.splitlines(keepends=True) for text in texts], random.Random(seed), []
    while queues := [queue for queue in queues if queue]:
        lines.append(chance.choice(queues).pop(0))
    return "".join(lines).encode()


@pytest.mark.slow
@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 1 << 30))
def test_32_ranks_that_name_themselves_each_keep_their_frames(seed):
    texts = [traceback(TO_THE_LOGITS, message(), f"[rank{rank}]: ") for rank in range(32)]
    messages = read_log(SimpleNamespace(), io.BytesIO(shuffled(texts, seed))).messages
    assert sorted((one.rank, places(one), one.code) for one in messages) == [(n, PLACES, CODE) for n in range(32)]


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 1 << 30))
def test_32_ranks_with_no_prefix_still_give_the_failing_line(seed):
    texts = [traceback(TO_THE_LOGITS, message())] * 32
    (one,) = read_log(SimpleNamespace(), io.BytesIO(shuffled(texts, seed))).messages
    assert one.traceback.site(1) == "linear.py:125 <- net.py:24"


def test_an_error_that_wraps_it_does_not_replace_its_frames(tmp_path):
    text = (
        traceback(TO_THE_LOGITS, message())
        + "\nThe above exception was the direct cause of the following exception:\n\n"
    )
    text += traceback([("/job/train.py", 50, "<module>", "raise Failed(e) from e")], "RuntimeError: " + message())
    assert verdict(tmp_path, text)["culprit"] == "logits"


def test_a_replicas_frames_go_on_from_those_that_raised_it_again(tmp_path):
    reraise = (f"{SITE}/torch/_utils.py", 700, "reraise", "raise exception")
    text = traceback([MAIN, reraise], "torch.OutOfMemoryError: Caught OutOfMemoryError in replica 0 on device 0.")
    (one,) = parse(tmp_path, text + "Original " + traceback([CALL, HEAD, CALL, LINEAR], message())).messages
    assert places(one) == [*PLACES[:-1], ("_utils.py", 700), ("train.py", 40)]


def test_a_message_does_not_borrow_an_earlier_errors_frames(tmp_path):
    (one,) = parse(tmp_path, traceback(TO_THE_LOGITS, "KeyError: 'x'") + message()).messages
    assert one.traceback is None


def test_words_in_quoted_code_report_nothing(tmp_path):
    frame = ("/job/train.py", 7, "<module>", 'check("CUDA error: out of memory")')
    assert not parse(tmp_path, traceback([frame], "KeyError: 'x'")).messages


@pytest.mark.parametrize(
    "above",
    [
        "    logp = logits.log_softmax(-1)",
        "[rank1]:     logp = logits.log_softmax(-1)",
        "---> 12 logp = logits.log_softmax(-1)\n     13 return logp",
        "│   11 │   pass      │\n│ ❱ 12 │   logp = logits.log_softmax(-1) │\n│   13 │   return logp │\n╰───╯",
    ],
    ids=["python", "rank", "ipython", "rich"],
)
def test_a_paste_that_starts_below_the_last_frame_still_has_its_line(tmp_path, above):
    assert verdict(tmp_path, f"{above}\n{message()}")["culprit"] == "logits"


@pytest.mark.parametrize(
    "text", [f"```{message()}```", f"`{message()}`", "**" + message().replace("memory.", "memory.**", 1)]
)
def test_markdowns_marks_are_passed_over(tmp_path, text):
    assert verdict(tmp_path, text)["live_bytes"] == 70 << 30


def test_a_notebooks_other_error_is_named(tmp_path):
    text = "KeyError      Traceback (most recent call last)\nCell In[4], line 2\n----> 2 row['y']\n\nKeyError: 'y'\n"
    error = parse(tmp_path, text).error
    assert (error.text, error.site, error.is_uncaught) == ("KeyError: 'y'", "<ipython-input>:2", True)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/*.log")), ids=lambda path: path.parent.name)
def test_a_real_jobs_log_is_one_whole_run_with_no_other_error(tmp_path, path):
    log = parse(tmp_path, path.read_bytes())
    assert (log.number, log.error, log.is_cut_short) == (1, None, False)
