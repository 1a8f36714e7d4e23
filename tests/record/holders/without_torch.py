"""Checks of what differs between Python's releases. They need only the standard library, so any Python can run them.

python -m unittest tests.record.holders.without_torch
"""

# The walk reads the variables of a scene, though nothing else does.
# ruff: noqa: F841

import bdb
import functools
import gc
import sys
import threading
import unittest
import weakref

from tracekit.record.holders import frames, roots, source
from tracekit.record.holders.heap import Heap, Limits, tracked_objects
from tracekit.record.holders.paths import PathFinder


class Payload:
    """It stands for a tensor."""

    def __init__(self, label):
        self.label = label


class Box:
    pass


class Slotted:
    __slots__ = ("kept",)


def payload_paths():
    """Takes the steps that `walk` takes, and returns the path of each payload by its label."""
    threads = list(frames.running_calls().values())
    tracked = tracked_objects()
    calls, modules = [call for calls in threads for call in calls], roots.namespaces(threads)
    skipped = [
        *modules,
        *sys.modules.values(),
        *calls,
        *(part for call in calls for part in (call.frame, call.variables)),
    ]
    heap = Heap(lambda kind: None, skipped, Limits(seconds=300))
    variables = list(roots.named_roots(threads, lambda call: False, None))
    heap.explore(value for _, value in variables)
    heap.explore([value for namespace in modules for value in namespace.values()])
    named = set(heap.objects)
    heap.explore(tracked)
    tracked.clear()
    labels = {id(payload): payload.label for payload in heap.instances_of(Payload)}
    leading = heap.leading_to(labels)
    starts = [root for root, _ in variables if root.key in leading]
    starts += roots.unnamed_roots(heap, [key for key in leading if key not in named])
    paths = PathFinder(heap, set(leading), lambda thing: [], id).best_paths(starts)
    return {label: paths[key].exact() for key, label in labels.items()}


# The frames of a walk are not the job's, and the walk knows them by their folder.
payload_paths.__code__ = payload_paths.__code__.replace(co_filename=frames.__file__)


def hold_until_resumed(batch):
    yield
    del batch
    yield


async def wait_with(request):
    await type("Pause", (), {"__await__": lambda self: iter([None])})()


def fail_with(activation):
    raise ValueError


def error_of(function, label):
    try:
        function(Payload(label))
    except ValueError as error:
        return error


def in_a_cycle(payload):
    box = Box()
    box.payload, box.itself = payload, box
    return box


class Checks(unittest.TestCase):
    def setUp(self):
        gc.collect()
        gc.disable()
        self.addCleanup(gc.enable)

    def test_each_kind_of_reference_is_spelled(self):
        plain, items = Payload("plain"), [None, {"key": Payload("items[1]['key']")}]
        box, slotted = Box(), Slotted()
        box.kept, slotted.kept = Payload("box.kept"), Payload("slotted.kept")
        kind = type("Kind", (), {"kept": Payload("kind.kept")})
        closure = (lambda kept: lambda: kept)(Payload("closure.__closure__['kept']"))
        bound = functools.partial(print, Payload("bound.args[0]"))
        cached = functools.lru_cache(Payload)
        cached("cached[*]")
        paused = hold_until_resumed(Payload("paused.gi_frame.f_locals['batch']"))
        next(paused)
        waiting = wait_with(Payload("waiting.cr_frame.f_locals['request']"))
        waiting.send(None)
        error = error_of(fail_with, "error.__traceback__.f_locals['activation']")
        in_a_cell = Payload("in_a_cell")
        found = (lambda: in_a_cell and payload_paths())()
        self.assertEqual(list(found.values()), list(found))
        self.assertEqual(len(found), 12)

    def test_only_what_a_collection_frees_is_garbage(self):
        dropped = weakref.ref(in_a_cycle(Payload("dropped")))
        _, found = in_a_cycle(Payload("on the stack")), payload_paths()
        self.assertEqual(found, {"dropped": "(garbage Box).payload", "on the stack": "(unnamed Box).payload"})
        self.assertIsNotNone(dropped())
        gc.collect()
        self.assertIsNone(dropped())

    def test_nothing_is_kept_alive(self):
        for walks in (1, 3):
            variable, paused = Payload("variable"), hold_until_resumed(Payload("paused"))
            next(paused)
            error = error_of(fail_with, "failed")
            alive = [weakref.ref(thing) for thing in gc.get_objects() if type(thing) is Payload]
            for _ in range(walks):
                payload_paths()
            next(paused)
            del variable, error
            self.assertEqual([thing() for thing in alive], [None] * 3)

    def test_another_threads_variable_is_named_and_not_kept(self):
        ready, walked, outcome = threading.Event(), threading.Event(), []

        def work():
            batch = Payload("batch")
            alive = weakref.ref(batch)
            ready.set()
            walked.wait()
            del batch
            outcome.append(alive())

        thread = threading.Thread(target=work)
        thread.start()
        ready.wait()
        try:
            found = payload_paths()
        finally:
            walked.set()
            thread.join()
        self.assertEqual((found, outcome), ({"batch": "batch"}, [None]))

    def test_tuples_that_are_being_built_are_left_alone(self):
        ready, walked, outcome = threading.Event(), threading.Event(), []

        def load():
            yield Payload("loaded")
            ready.set()
            walked.wait()

        thread = threading.Thread(target=lambda: outcome.append(tuple(load())))
        thread.start()
        ready.wait()
        gc.collect()
        try:
            found, tracked = payload_paths(), tracked_objects()
        finally:
            walked.set()
            thread.join()
        self.assertEqual(list(found), ["loaded"])
        self.assertEqual([len(built) for built in outcome], [1])

    def test_a_kept_result_of_locals_stays_as_it_was(self):
        def build(width):
            settings = locals()
            later = Payload("later")
            self.assertIn("later", payload_paths())
            return settings

        self.assertEqual(build(8), {"self": self, "width": 8})

    def test_a_function_that_only_reads_locals_has_its_variables_named(self):
        def describe(batch):
            text = "{batch.label}".format(**locals())
            return payload_paths(), sorted(locals().keys())

        self.assertEqual(describe(Payload("batch")), ({"batch": "batch"}, ["batch", "text"]))

    def test_a_walk_from_a_tracing_or_profiling_function_leaves_the_variables(self):
        def job(first):
            second = abs(first) + 1
            return first, second

        def by_name(frame, event, argument):
            frames.running_calls()
            return by_name

        def by_position(*arguments):
            frames.running_calls()
            return by_position

        def climbing(frame, event, argument):
            if event == "line":
                frame = frame.f_back
            frames.running_calls()
            return climbing

        for install, installed in ((sys.settrace, sys.gettrace()), (sys.setprofile, sys.getprofile())):
            for function in (by_name, by_position, climbing):
                with self.subTest(install=install.__name__, function=function.__name__):
                    install(function)
                    try:
                        result = job(1)
                    finally:
                        install(installed)
                    self.assertEqual(result, (1, 2))

    def test_a_debugger_still_sees_the_variables(self):
        seen = []

        class Debugger(bdb.Bdb):
            def user_line(self, frame):
                variables = frame.f_locals
                seen.append((payload_paths(), variables["batch"].label))
                self.set_continue()

        def job(batch):
            return batch.label

        self.assertEqual(Debugger().runcall(job, Payload("x")), "x")
        self.assertEqual([(list(paths), label) for paths, label in seen], [(["x"], "x")])

    def test_the_running_statement_is_found_in_the_source(self):
        sources, history, spent = source.Sources(), [], None
        history.append(
            next(iter(frames.running_calls().values()))[-1],
        )
        locations = sources.locate(history[0].file, history[0].line)
        text = "history.append(next(iter(frames.running_calls().values()))[-1])"
        self.assertEqual(source.text_of(locations[0].statement), text)
        self.assertEqual([line.text for line in sources.lines_that_add([__file__], ["history"], None)], [text])
        self.assertEqual([source.is_read_again(locations, name) for name in ("sources", "spent")], [True, False])
        history.clear()
