"""What tracekit can know of a framework. docs/architecture.md shows how to add one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tracekit.frameworks.rule import CategoryRule
from tracekit.scenario import StateModel
from tracekit.vocabulary.edits import Words


@dataclass(frozen=True)
class Signature:
    """How to recognise something in a capture: by a Python frame, or by an operator or an annotation that ran."""

    file: str | None = None  # This regular expression matches any part of the frame's path.
    function: str = ".*"  # This one matches the whole name of that frame's function.
    operator: str | None = None  # This one matches the whole name of an operator or an annotation.
    unless_operator: str | None = None  # If this ran too, `operator` belongs to another framework, and is ignored.


@dataclass(frozen=True)
class ImpliedFact:
    """A fact about the job that is true if the capture shows a signature."""

    fact: str  # This names a field of `JobFacts`.
    value: bool | int | str
    signature: Signature


@dataclass(frozen=True)
class Patterns:
    """Regular expressions that the general rules and the search for phases use. Those of all frameworks are joined."""

    # These match any part of a Python frame's path.
    library_files: str = ""  # The code is not the user's own.
    engine_files: str = ""  # Hooks that run on autograd's threads begin here.
    wrapper_files: str = ""  # The frames only pass a call on, and never say what an allocation is for.
    plumbing_files: str = ""  # This is inner machinery, so an allocation is reported at its caller.
    around_model_files: str = ""  # A function called `forward` here is not the model's.
    optimizer_files: str = ""  # Optimizers are implemented here.
    weight_loader_files: str = ""  # A model's weights are built or loaded here.
    gradient_reducer_files: str = ""  # What backward makes and this code frees is a weight's gradient.

    # These match any part of "path:function", and tell the phase of a step.
    setup_calls: str = ""
    model_calls: str = ""
    backward_calls: str = ""
    optimizer_calls: str = ""
    compiled_backward_calls: str = ""  # The frames below it are generated, and name the forward code that they mirror.
    recomputing_calls: str = ""
    closure_calls: str = ""  # Forward and backward run below this, from inside optimizer.step().

    # These match any part of "path:function" too, and tell what the job is doing.
    training_calls: str = ""
    evaluation_calls: str = ""
    generation_calls: str = ""
    saving_calls: str = ""
    loading_calls: str = ""
    building_calls: str = ""  # One call makes one whole model, whatever it reads to do so.

    # These match "path:function" too. They are the sites of culprits, in a capture's stacks and in a log's traceback.
    attention_calls: str = ""  # Attention is written out in operators here.
    fused_attention_calls: str = ""  # Scores appear here only where no fused kernel could be used.
    loss_calls: str = ""  # Logits are made or copied here.
    pairwise_calls: str = ""  # Each item is compared with every other here.
    cache_calls: str = ""  # Generation's keys and values are stored here.
    collecting_calls: str = ""  # A library gathers the results of all batches here.
    metric_calls: str = ""  # A metric takes a batch's predictions here, and may keep them all.
    multi_tensor_calls: str = ""  # An optimizer steps all the weights at once here.
    gathering_calls: str = ""  # A sharded model's weights are made whole here, on request and not for a pass.
    checkpoint_reading_calls: str = ""  # A file's tensors are put on a device here.
    state_calls: str = ""  # The model's state is made or spread over the ranks here, whatever the batch.
    weight_handling_calls: str = ""  # What a pass allocates below this is a copy of weights, and no activation.
    pinning_calls: str = ""  # Host memory is pinned here.

    # This matches the whole name of a function that moves a batch to the device.
    batch_movers: str = ""

    # These match the start of an operator's or an annotation's name.
    forward_operators: str = ""
    forward_annotations: str = ""
    # This matches a whole name. What is freed under it is a weight's gradient.
    gradient_reducer_operators: str = ""
    # This matches any part of a name. Where one ran, the uploads and all-gathers of a pass bring weights.
    weight_fetch_operators: str = ""


@dataclass(frozen=True)
class Renaming:
    """An argument or a method that a library renamed, and that a fix mentions.

    The fix gives the new name only if the job's release is known to have it.
    """

    library: str
    since: tuple[int, ...]
    old: str
    new: str


@dataclass(frozen=True, eq=False)
class Framework:
    """A library, or one mode of it such as pipeline parallelism. A job may use several."""

    name: str
    signature: Signature  # The job uses the framework if its capture shows this.
    # A strategy, such as DDP or FSDP, decides how the model's state is spread over the ranks. A job has at most one.
    is_strategy: bool = False
    # This says how it does so. Without it, the predictor refuses every change that touches a strategy's model state.
    state_model: StateModel | None = None
    log_marks: tuple[str, ...] = ()  # A log or a file of arguments with one of these literals is of such a job.
    implied_facts: tuple[ImpliedFact, ...] = ()
    patterns: Patterns = Patterns()
    # These recognise its own code, and are tried before the general rules for the model's weights.
    rules: tuple[CategoryRule, ...] = ()
    # These guess by size and order, and are tried once the weights have their labels.
    late_rules: tuple[CategoryRule, ...] = ()
    # These are its own words for fixes, keyed by their identities in fix_catalogue/.
    spellings: Mapping[str, Words] = field(default_factory=dict)
    renamings: tuple[Renaming, ...] = ()  # They apply to its own spellings only.
    # The predictor has no model of what these `whatif` keys do under it, and refuses them.
    unmodelled_keys: tuple[str, ...] = ()
    # Its ranks hold different amounts of memory by design.
    has_uneven_ranks: bool = False
