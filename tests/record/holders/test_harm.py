"""The walk runs none of the job's code, keeps nothing alive and stores none of its data."""

# The walk reads the variables of a scene, though nothing else does.
# ruff: noqa: F841

import gc
import json
import warnings
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.record.holders.scenes import ELEMENTS, Box, Planted, collector_off, holder_at, walk
from tracekit.record.holders.walk import Failure

SPECIAL_METHODS = (
    *("__getattribute__", "__len__", "__iter__", "__getitem__", "__contains__", "__eq__", "__hash__", "__repr__"),
    *("__str__", "__format__", "__dir__", "__sizeof__", "keys", "values", "items", "get", "copy"),
    *("__instancecheck__", "__subclasscheck__", "untyped_storage", "data_ptr", "size", "parameters"),
)
# This is more items than the walk copies at once.
LONG = 30_000


def spy_on(base, ran, metaclass=None):
    """Returns a subclass that works as its base does, and notes each of its methods and properties that runs."""

    def noting(name, action):
        def method(*arguments, **options):
            ran.append(f"{base.__name__}.{name}")
            return action(*arguments, **options)

        return method

    def missing(self, name):
        raise AttributeError(name)

    inherited = {name: vars(parent)[name] for parent in base.__mro__[::-1] for name in vars(parent)}
    members = {name: noting(name, inherited[name]) for name in SPECIAL_METHODS if inherited.get(name)}
    members["__getattr__"] = noting("__getattr__", inherited.get("__getattr__", missing))
    members["__bool__"] = noting("__bool__", lambda self: True)
    members["__class__"] = property(noting("__class__", type))
    members["lazy"] = property(noting("lazy", id))
    return (metaclass or type(base))("Spy", (base,), members)


def overriding_torch(ran):
    """Returns tensor subclasses and modes that note each call to them."""

    class Function(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            ran.append(f"subclass {function}")
            return super().__torch_function__(function, types, arguments, options)

    class Wrapper(torch.Tensor):
        @staticmethod
        def __new__(cls, inner):
            policies = {"dispatch_sizes_strides_policy": "sizes", "dispatch_device": True, "dispatch_layout": True}
            wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, **policies)
            wrapper.inner = inner
            return wrapper

        @classmethod
        def __torch_dispatch__(cls, function, types, arguments=(), options=None):
            ran.append(f"wrapper {function}")
            return function(arguments[0].inner, *arguments[1:])

    class FunctionMode(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            ran.append(f"function mode {function}")
            return function(*arguments, **(options or {}))

    class DispatchMode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            ran.append(f"dispatch mode {function}")
            return function(*arguments, **(options or {}))

    return Function, Wrapper, FunctionMode(), DispatchMode()


def walk_at_a_statement_that_names(thing, mapping, items, function, wrapper):
    """At a failure, the walk looks up what the running statement names."""
    return walk("cpu", Failure.now()) or (thing.lazy, thing.other, mapping["kept"], items[0], function.shape, wrapper)


def test_no_code_of_the_jobs_runs_and_its_odd_objects_are_still_entered():
    planted, ran = Planted(), []
    new, metaclass = planted.new, spy_on(type, ran)
    thing = spy_on(Box, ran, metaclass)(kept=new("thing.kept"))
    kind = spy_on(object, ran, metaclass)
    kind.kept = new("kind.kept")
    mapping = spy_on(dict, ran, metaclass)(kept=new("mapping['kept']"))
    items = spy_on(list, ran)([new("items[*]")])
    many = spy_on(list, ran)([*range(LONG), new("many[*]")])
    fixed = spy_on(tuple, ran)([new("fixed[0]")])
    members = spy_on(set, ran)([new("members[*]")])
    keyed = {spy_on(str, ran)("name"): new("keyed[*]"), thing: None}
    error = spy_on(Exception, ran)(new("error.args[0]"))
    model = spy_on(torch.nn.Linear, ran)(2, 2)
    planted.note("model.parameters()[*]", model.weight)
    tensor = new("tensor").as_subclass(spy_on(torch.Tensor, ran))
    function_class, wrapper_class, function_mode, dispatch_mode = overriding_torch(ran)
    function = new("function").as_subclass(function_class)
    wrapper = wrapper_class(new("wrapper.inner"))
    sparse, result = torch.eye(2).to_sparse(), model.weight * 2  # Asking a result for its gradient would warn.

    with collector_off(), warnings.catch_warnings():
        warnings.simplefilter("error")
        filters = list(warnings.filters)
        garbage = type("Finalized", (Box,), {"__del__": lambda self: ran.append("__del__")})(kept=torch.ones(1))
        garbage.itself = garbage
        del garbage
        with function_mode, dispatch_mode:
            ran.clear()
            found = walk_at_a_statement_that_names(thing, mapping, items, function, wrapper)
            ran_in_walk = list(ran)
        assert warnings.filters == filters
    assert ran_in_walk == []
    assert [holder_at(found, address)["path"] for address in planted.values()] == list(planted)


def test_a_lazy_clone_is_not_made_to_copy_its_memory():
    original = torch.ones(ELEMENTS)
    address = original.data_ptr()
    clone = torch._lazy_clone(original)
    assert holder_at(walk("cpu"), address)["path"] in ("original", "clone")
    assert torch._C._data_address(original) == torch._C._data_address(clone) == address


def hold_until_resumed(batch):
    yield
    del batch
    yield


@pytest.mark.parametrize("walks", [1, 2])
def test_what_the_job_lets_go_of_dies_at_once(walks):
    alive = {}

    def watched(label, thing):
        alive[label] = weakref.ref(thing)
        return thing

    def fail(argument):
        return [walk("cpu", Failure.now()) for _ in range(walks)]

    torch.optim.SGD([torch.ones(1)])  # The first optimizer imports modules, which keep the frames that did so.
    with collector_off():
        variable = watched("variable", torch.ones(1))
        watched("storage", variable.untyped_storage())
        model = watched("model", torch.nn.Linear(2, 2))
        optimizer = watched("optimizer", torch.optim.SGD(model.parameters()))
        loss = (model.weight * watched("saved", torch.ones(2))).sum()
        paused = hold_until_resumed(watched("in a generator", torch.ones(1)))
        next(paused)
        found = fail(watched("argument", torch.ones(1)))
        next(paused)
        del variable, model, optimizer, loss
        assert [label for label, thing in alive.items() if thing() is not None] == []
        assert not gc.isenabled()


def test_the_collector_is_paused_and_then_runs_again_even_if_the_walk_fails():
    collections = []

    def note(phase, _):
        collections.append(phase)

    gc.collect()
    gc.callbacks.append(note)
    try:
        walk("cpu")
    finally:
        gc.callbacks.remove(note)
    # Unpaused, the walk's own objects would start hundreds. One may be due as soon as it ends.
    assert collections.count("start") <= 1
    assert gc.isenabled()
    with pytest.raises(AttributeError):
        walk("cpu", limits=None)
    assert gc.isenabled()


def test_no_value_and_no_text_of_the_jobs_is_stored():
    planted = Planted()
    sentence, token = "the patient has a cough", "hf_" + "a1B2" * 8
    long_word, number = "word" * 30, 31337.25
    values = planted.note("values", torch.full((ELEMENTS,), number))
    keyed = {key: planted.new(key) for key in (sentence, token, long_word, (sentence,), sentence.encode(), "short")}
    box = Box(text=sentence, **{name: planted.new(f".{name}") for name in (sentence, "a" * 40 + sentence, long_word)})
    models = {token: torch.nn.Linear(2, 2)}
    error = ValueError(sentence, planted.new("error"))
    globals()[sentence] = planted.new("global")
    try:
        found = walk("cpu", Failure.now()) or print(values, password="hunter2")  # A comment is not stored.
    finally:
        del globals()[sentence]
    stored = json.dumps(found)
    assert [text for text in ("patient", token, long_word, str(number), "hunter2", "A comment") if text in stored] == []
    assert all(holder_at(found, address)["reach"] == "named" for address in planted.values())
    statement = found["failure"]["statements"][0]
    assert statement["text"].endswith("print(values, password='***')")
    assert statement["operands"] == [{"name": "values", "shape": (ELEMENTS,), "dtype": "float32", "is_weight": False}]
