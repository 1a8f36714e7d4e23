"""The table of stacks keeps its answers, and must not give one that is out of date."""

import pickle

from tracekit.evidence.stacks import Stacks, frame_test
from tracekit.vocabulary.frames import Frame, Kind


def test_a_search_finds_the_stacks_that_were_added_since_the_last_one():
    stacks, is_forward = Stacks(), frame_test(Kind.PYTHON, "forward")

    def frame(name, line):
        return stacks.add_frame(Frame(kind=Kind.PYTHON, name=name, file="train.py", line=line))

    forward, main = frame("forward", 10), frame("main", 20)
    first = stacks.add([forward])
    stacks.add([main])
    assert stacks.containing(is_forward) == [first]
    of_known_frames = stacks.add([forward, main])
    assert stacks.containing(is_forward) == [first, of_known_frames]
    of_a_new_frame = stacks.add([frame("forward", 11)])
    assert stacks.containing(is_forward) == [first, of_known_frames, of_a_new_frame]
    assert pickle.loads(pickle.dumps(stacks)).containing(is_forward) == [first, of_known_frames, of_a_new_frame]


def test_a_search_by_innermost_frame_finds_the_stacks_that_were_added_since_the_last_one():
    stacks, is_forward = Stacks(), frame_test(Kind.PYTHON, "forward")
    forward, main = (stacks.add_frame(Frame(Kind.PYTHON, name, "train.py")) for name in ("forward", "main"))
    first = stacks.add([forward])
    assert stacks.ending_in(is_forward) == [first]
    stacks.add([main, forward])
    later = stacks.add([forward, main])
    assert stacks.ending_in(is_forward) == [first, later]
