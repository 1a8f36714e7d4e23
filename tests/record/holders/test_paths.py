"""The walk names the reference that a scene has planted."""

# The walk reads the variables of a scene, though nothing else does.
# ruff: noqa: F841, RUF059

import functools
import gc
import threading
import weakref
from collections import OrderedDict, deque, namedtuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from tests.record.holders.scenes import BYTES, ELEMENTS, Box, Planted, collector_off, holder_at, walk
from tracekit.record.holders.walk import Failure

Pair = namedtuple("Pair", "first second")
A_GLOBAL = []
# This is more items than the walk spells the indices of.
LONG = 30_000
# Older releases of torch do not show what a node has saved without unpacking it.
needs_packed_tensors = pytest.mark.skipif(
    not hasattr(torch._C._autograd.SavedTensor, "data"), reason="This torch hides saved tensors."
)


class Slotted:
    __slots__ = ("empty", "kept")


def fail_with(activation):
    raise ValueError


def produce(batch):
    yield


def wait_with(queued, ready, done):
    queued = queued()
    ready.set()
    done.wait()


@pytest.fixture(scope="module")
def references():
    """Holds a tensor in each way that Python has, and returns what one walk says of each."""
    planted = Planted()
    new = planted.new
    plain = new("variable")
    items = [new("list"), new("second in list")]
    record = {"logits": new("dictionary"), 7: new("numbered")}
    ordered = OrderedDict(last=new("ordered"))
    pair = Pair(None, new("tuple"))
    recent, members, keyed = deque([new("deque")]), {new("set")}, {new("key"): None}
    long_list = [*range(LONG), new("long list")]
    long_dict = dict.fromkeys(range(LONG)) | {"last": new("long dictionary")}
    box = Box(inner=Box(value=new("attribute")))
    slotted = Slotted()
    slotted.kept = new("slot")
    registry = type("Registry", (), {"shared": new("class attribute")})
    closure = (lambda captured: lambda: captured)(new("closure"))
    bound = functools.partial(print, new("partial"))

    def with_defaults(history=[new("default")], *, mask=new("keyword's default")):  # noqa: B006, B008
        pass

    tagged = torch.ones(1)
    tagged.extra = new("tensor's attribute")
    A_GLOBAL.append(new("global"))

    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.ones(2, 2)).sum().backward()
    optimizer.step()
    planted.note("weight", model[0].weight)
    planted.note("gradient", model[0].weight.grad)
    planted.note("buffer", model[1].running_mean)
    planted.note("momentum", optimizer.state[model[0].weight]["momentum_buffer"])
    hooked = torch.nn.Identity()
    hooked.register_forward_hook((lambda outputs: lambda *_: outputs)([new("hook")]))

    cached = functools.lru_cache(lambda label: new(label))
    cached("cache")
    errors = []
    try:
        fail_with(new("traceback"))
    except ValueError as error:
        errors.append(error)
    paused = produce(new("generator"))
    next(paused)
    chain = None
    for number in range(100):
        chain = Box(value=new(f"link {number}"), next=chain)

    row = new("view", ELEMENTS * 100)[:ELEMENTS]
    halves = list(new("halves").chunk(2))
    storage = new("storage").untyped_storage()
    sparse = torch.eye(4).to_sparse()
    planted.note("sparse", sparse._values())

    ready, done = threading.Event(), threading.Event()
    thread = threading.Thread(target=wait_with, args=(lambda: new("thread"), ready, done))
    thread.start()
    ready.wait()
    found = walk("cpu")
    done.set()
    thread.join()
    A_GLOBAL.clear()
    assert found["stopped_by"] is None
    return {label: holder_at(found, address) for label, address in planted.items()}


PATHS = {
    "variable": "plain",
    "list": "items[*]",
    "second in list": "items[*]",
    "dictionary": "record['logits']",
    "numbered": "record[*]",
    "ordered": "ordered['last']",
    "tuple": "pair[1]",
    "deque": "recent[*]",
    "set": "members[*]",
    "key": "keyed.keys()[*]",
    "long list": "long_list[*]",
    "long dictionary": "long_dict[*]",
    "attribute": "box.inner.value",
    "slot": "slotted.kept",
    "class attribute": "registry.shared",
    "closure": "closure.__closure__['captured']",
    "partial": "bound.args[0]",
    "default": "with_defaults.__defaults__[0][*]",
    "keyword's default": "with_defaults.__kwdefaults__['mask']",
    "tensor's attribute": "tagged.extra",
    "global": f"{__name__}.A_GLOBAL[*]",
    "hook": "hooked._forward_hooks[*].__closure__['outputs'][*]",
    "cache": "cached[*]",
    "traceback": "errors[*].__traceback__.f_locals['activation']",
    "generator": "paused.gi_frame.f_locals['batch']",
    "thread": "queued",
    "view": "row",
    "halves": "halves[*]",
    "storage": "storage",
    "sparse": "sparse",
}


@pytest.mark.parametrize("label", PATHS)
def test_a_tensor_is_named_by_the_reference_that_holds_it(references, label):
    assert (references[label]["path"], references[label]["reach"]) == (PATHS[label], "named")


def test_a_variable_is_named_with_its_function_on_any_thread(references):
    assert [references[label]["function"] for label in ("variable", "thread", "global")] == [
        "references",
        "wait_with",
        None,
    ]


def test_a_models_tensors_are_told_apart(references):
    found = [references[label] for label in ("weight", "gradient", "buffer", "momentum")]
    assert [one["holds"] for one in found] == ["weights", "gradients", "buffers", "optimizer_state"]
    assert [one["variable"].startswith("model") for one in found] == [True, True, True, False]
    assert found[-1]["variable"] == "optimizer.state"


def test_a_linked_list_is_one_holder_behind_its_head(references):
    assert {references[f"link {number}"]["path"] for number in range(99)} == {"chain.next.value"}
    assert references["link 99"]["path"] == "chain.value"


def test_a_view_holds_its_whole_block(references):
    view = references["view"]
    assert (view["bytes"], view["used_bytes"], view["shape"]) == (100 * BYTES, BYTES, (ELEMENTS,))
    assert "used_bytes" not in references["halves"]
    assert (references["variable"]["shape"], references["variable"]["dtype"]) == ((ELEMENTS,), "float32")


@pytest.fixture(scope="module")
def graphs():
    """Returns what one walk says of tensors that only graphs hold, what it ran, and the gradient afterwards."""
    planted, ran = Planted(), []
    weight = torch.ones(ELEMENTS, requires_grad=True)

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, value):
            context.save_for_backward(planted.new("saved by a function"))
            context.mask = planted.new("on a context")
            return value.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient * context.saved_tensors[0] * context.mask

    def layer(value):
        ran.append("layer")
        return value * torch.ones(ELEMENTS)

    def unpack(packed):
        ran.append("unpack")
        return packed.tensor

    losses = [(weight * planted.new("saved")).sum()]
    custom = Scale.apply(weight).sum()
    recomputed = checkpoint(layer, planted.note("checkpoint's input", weight + 1), use_reentrant=False).sum()
    with torch.autograd.graph.save_on_cpu():
        offloaded = (weight * planted.new("offloaded")).sum()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: Box(tensor=tensor), unpack):
        packed = (weight * planted.new("packed")).sum()
    spent = (weight * torch.ones(ELEMENTS)).sum()
    spent.backward()

    ran.clear()
    found = walk("cpu")
    ran_in_walk = list(ran)
    (losses[0] + custom + recomputed + offloaded + packed).backward()
    return Box(found=found, planted=planted, ran_in_walk=ran_in_walk, ran=ran, gradient=weight.grad.tolist())


@pytest.mark.parametrize(
    ("label", "variable"),
    [
        ("on a context", "custom"),
        pytest.param("saved", "losses", marks=needs_packed_tensors),
        pytest.param("saved by a function", "custom", marks=needs_packed_tensors),
        pytest.param("checkpoint's input", "recomputed", marks=needs_packed_tensors),
        pytest.param("offloaded", "offloaded", marks=needs_packed_tensors),
        pytest.param("packed", "packed", marks=needs_packed_tensors),
    ],
)
def test_a_saved_tensor_is_named_by_the_variable_that_keeps_its_graph(graphs, label, variable):
    holder = holder_at(graphs.found, graphs.planted[label])
    assert (holder["variable"], holder["holds"]) == (variable, "graph")


def test_nothing_is_recomputed_or_unpacked_until_backward_does_it(graphs):
    assert graphs.ran_in_walk == []
    assert sorted(graphs.ran) == ["layer", "unpack"]
    assert graphs.gradient == [6.0] * ELEMENTS  # Each of the six losses adds one.


@needs_packed_tensors
def test_a_walk_from_inside_backward_names_the_node_and_what_it_saved():
    planted, walks = Planted(), []

    class Failing(torch.autograd.Function):
        @staticmethod
        def forward(context, value):
            context.save_for_backward(planted.new("saved"))
            return value.clone()

        @staticmethod
        def backward(context, gradient):
            walks.append(walk("cpu", Failure.now()))
            return gradient

    loss = Failing.apply(torch.ones(1, requires_grad=True)).sum()
    loss.backward()
    assert holder_at(walks[0], planted["saved"])["holds"] == "graph"
    node = walks[0]["failure"]["node"]
    assert (node["function"], [one["shape"] for one in node["operands"]]) == ("FailingBackward", [(ELEMENTS,)])


def drop_in_a_cycle(tensor):
    box = Box(tensor=tensor)
    box.itself = box
    return box


def keep_an_error(activation):
    try:
        raise ValueError
    except ValueError as error:
        kept = error  # The frame and its error now refer to each other.


def test_garbage_is_what_a_collection_then_frees():
    planted, alive = Planted(), {}

    def new(label):
        tensor = planted.new(label)
        alive[label] = weakref.ref(tensor)
        return tensor

    def walk_and_collect():
        found = walk("cpu")
        before = {label for label, tensor in alive.items() if tensor() is not None}
        gc.collect()
        return found, before, {label for label, tensor in alive.items() if tensor() is None}

    with collector_off():
        drop_in_a_cycle(new("cycle"))
        keep_an_error(new("error"))
        named = drop_in_a_cycle(new("named cycle"))
        shared = drop_in_a_cycle(new("also named")).tensor
        # Until the call returns, only the interpreter's stack has the first two items.
        *_, (found, before, freed) = (
            drop_in_a_cycle(new("cycle on the stack")),
            drop_in_a_cycle(new("tensor on the stack")).tensor,
            walk_and_collect(),
        )
    reaches = {label: holder_at(found, address)["reach"] for label, address in planted.items()}
    assert before == set(planted)
    assert freed == {label for label, reach in reaches.items() if reach == "garbage"} == {"cycle", "error"}
    assert reaches["cycle on the stack"] == reaches["tensor on the stack"] == "unnamed"
    assert holder_at(found, planted["cycle"])["path"] == "(garbage Box).tensor"


NODES, BLOCKS = 40, 24
node_numbers, block_numbers = st.integers(0, NODES - 1), st.integers(0, BLOCKS - 1)


def refer(node, target):
    if isinstance(node, list | deque):
        node.append(target)
    else:
        entries = node if isinstance(node, dict) else vars(node)
        entries[f"entry{len(entries)}"] = target


def random_graph(kinds, edges, placings, roots):
    """Returns the nodes that stay named, and the address of each block that any node has."""
    nodes = [kind() for kind in kinds]
    tensors = [torch.ones(ELEMENTS + number) for number in range(BLOCKS)]
    for source, target, is_wrapped in edges:
        refer(nodes[source], (nodes[target],) if is_wrapped else nodes[target])
    for node, block, is_view in placings:
        refer(nodes[node], tensors[block][1:] if is_view else tensors[block])
    watched = {
        number: (tensor.data_ptr(), weakref.ref(tensor.untyped_storage())) for number, tensor in enumerate(tensors)
    }
    return [nodes[root] for root in roots], watched


# Each example costs a walk, so there are few of them and they are large.
@settings(max_examples=4)
@given(
    st.lists(st.sampled_from([list, dict, deque, Box]), min_size=NODES, max_size=NODES),
    st.lists(st.tuples(node_numbers, node_numbers, st.booleans()), min_size=NODES, max_size=2 * NODES),
    st.lists(st.tuples(node_numbers, block_numbers, st.booleans()), min_size=BLOCKS, max_size=2 * BLOCKS),
    st.sets(node_numbers, max_size=3),
)
def test_each_block_of_any_graph_of_objects_is_counted_once(kinds, edges, placings, roots):
    with collector_off():
        kept, watched = random_graph(kinds, edges, placings, roots)
        living = {number: address for number, (address, storage) in watched.items() if storage() is not None}
        found = walk("cpu")
        # Python has collected nothing since the graph was built, so all of it is in the youngest generation.
        gc.collect(0)
    for number, address in living.items():
        holder = holder_at(found, address)
        assert holder["bytes"] == 4 * (ELEMENTS + number)
        assert holder["reach"] == ("garbage" if watched[number][1]() is None else "named")
    assert len({block["address"] for block in found["blocks"]}) == len(found["blocks"])
