"""Fixes that name the user's variable that holds the memory.

The detail `at` is the statement to change. Reports show it under the claim.
"""

from tracekit.fix_catalogue.fix import FixKind
from tracekit.vocabulary.edits import script, worded

_AFTER_WHAT_IT_STORES = "after the tensor that it stores"
_IMPORT_CHECKPOINT = script("from torch.utils.checkpoint import checkpoint")

# These make a variable release its tensors.
KEEP_A_NUMBER = FixKind(
    "keep-a-number",
    worded(
        "give {name} values without their graphs",
        script(".detach()", "after the tensor that it adds, or .item() for a plain number"),
    ),
)
KEEP_DETACHED = FixKind(
    "keep-detached", worded("give {name} tensors without their graphs", script(".detach()", _AFTER_WHAT_IT_STORES))
)
KEEP_DETACHED_ON_THE_HOST = FixKind(
    "keep-detached-on-the-host",
    worded("give {name} copies on the host, without their graphs", script(".detach().cpu()", _AFTER_WHAT_IT_STORES)),
)
CUT_THE_RETAINED_GRAPH = FixKind(
    "cut-the-retained-graph",
    worded(
        "drop retain_graph=True, and carry {name} into the next step without its graph",
        script(".detach()", "after {name}, at the end of each step"),
    ),
    cost="gradients that stop at each step's start",
)
BACKWARD_EACH_TERM = FixKind(
    "backward-each-term",
    "if {name} sums losses, call backward() on each as it is made, scaled as in the sum, and keep only its number",
)
CHECKPOINT_THE_LOOP = FixKind(
    "checkpoint-the-loop",
    worded(
        "recompute what {name} saves, a stretch of the loop at a time",
        _IMPORT_CHECKPOINT,
        script("checkpoint(stretch, x, use_reentrant=False)", "in place of each stretch"),
    ),
    cost="about a third more compute",
)
NO_GRAPH_OF_GRADIENTS = FixKind(
    "no-graph-of-gradients",
    "the gradients in {name} have graphs of their own: drop create_graph=True from backward, or take second "
    "derivatives with torch.autograd.grad",
)
REMOVE_HOOKS = FixKind("remove-hooks", "register each hook in {name} once, or call remove() on its handle after use")
KEEP_A_COPY = FixKind(
    "keep-a-copy", worded("give {name} a copy of each slice", script(".clone()", _AFTER_WHAT_IT_STORES))
)
KEEP_LESS = FixKind(
    "keep-less",
    worded(
        "keep {name} off the GPU",
        script(".cpu()", _AFTER_WHAT_IT_STORES),
        caveat="or store only the figure that you need, or empty it once it is used",
    ),
)
KEEP_LESS_ON_THE_HOST = FixKind(
    "keep-less-on-the-host", "store in {name} only the figure that you need, or empty it once it is used"
)
BOUND_THE_CACHE = FixKind("bound-the-cache", "let the cache {name} keep only its last few entries, or do without it")
KEEP_NO_MODELS = FixKind(
    "keep-no-models",
    "keep one model on the GPU, not one for each entry of {name}: share it if they are all the same, and else keep "
    "only a finished one's score, with its weights on the host or on disk",
)
# %reset leaves the last results that were shown, in a namespace that IPython hides.
FORGET_SHOWN = FixKind(
    "forget-shown",
    worded(
        "make the notebook forget what its cells have shown",
        script("%reset -f out", "in a cell"),
        script("get_ipython().user_ns_hidden.clear()", "in a cell"),
        script("gc.collect()", "in a cell"),
        caveat="end such cells with a semicolon from now on",
    ),
)
COLLECT_GARBAGE = FixKind(
    "collect-garbage",
    worded(
        "collect the garbage once you have let go of each",
        script("gc.collect()", "before the next is made< at {line}>"),
    ),
)
DELETE_VARIABLES = FixKind(
    "delete-variables",
    worded("let go of {names} once you are done", script("del {names}", "<before {line}>"), caveat="or assign None"),
)
LOOK_AT_HOLDER = FixKind("look-at-holder", "see whether {name}, the largest holder, can be smaller or on the host")
KEEP_ONLY_THE_MESSAGE = FixKind("keep-only-the-message", "give {name} the error's text, and not the error")
RETRY_OUTSIDE_THE_HANDLER = FixKind(
    "retry-outside-the-handler", "leave the except block before you try again, and keep no variable for the error"
)
# Before Python 3.13, clearing the error's frames leaves the copies of their variables that showing it made.
CLEAR_THE_LAST_ERROR = FixKind(
    "clear-the-last-error",
    worded(
        "put another error in its place, by running a cell that divides by zero",
        script("gc.collect()", "in the cell after that"),
    ),
)

# These concern autograd.
FREEZE = FixKind(
    "freeze",
    worded(
        "freeze {name}, and autograd saves nothing for it, as under no_grad",
        script(".requires_grad_(False)", "on it, once it is built"),
    ),
)
FREEZE_THE_REST = FixKind(
    "freeze-the-rest",
    worded(
        "freeze each weight of {name} that the optimizer was not given",
        script(".requires_grad_(False)", "on each of those weights"),
    ),
)
TRAIN_MODE = FixKind(
    "train-mode",
    worded(
        "put {name} in training mode, so that it checkpoints",
        script("{name}.train()", "before training< at {line}>, and after each evaluation"),
    ),
)

# These concern one batch.
LIMIT_THE_LONGEST = FixKind(
    "limit-the-longest", "limit the size of a batch: split it, or filter out, crop or truncate its longest samples"
)
BATCH_BY_SIZE = FixKind("batch-by-size", "fill each batch up to a total size, so that a long sample comes alone")
CUT_THE_SAMPLE = FixKind(
    "cut-the-sample",
    "the batch is one sample already: run it in overlapping windows or tiles, and join the results<, at {line}>",
)
USE_32_BITS = FixKind(
    "use-32-bits", "unless you need its precision, turn the model and its data to 32 bits with float()<, from {line}>"
)

# These concern one tensor.
MAKE_SHAPES_AGREE = FixKind(
    "make-shapes-agree",
    worded(
        "make the shapes agree: squeeze {name} to {shape}", script("{name}.reshape_as({other})", "in place of {name}")
    ),
)
PAIRS_IN_PIECES = FixKind("pairs-in-pieces", "if you do mean every pair, compute some of the rows at a time")
CHECKPOINTED_PIECES = FixKind(
    "checkpointed-pieces",
    worded(
        "compute and reduce it some rows at a time, each under a checkpoint, or autograd keeps them all",
        _IMPORT_CHECKPOINT,
        script("checkpoint(piece, x, use_reentrant=False)", "for each piece"),
    ),
    cost="computing it twice",
)
ASK_FOR_LESS = FixKind("ask-for-less", "look for an argument or another call that makes a reduced or a sparse result")
PIECES_IF_INDEPENDENT = FixKind(
    "pieces-if-independent",
    "if its rows do not depend on each other, compute some at a time, and checkpoint each piece that is trained on",
)
SPARSE_OR_PIECES = FixKind(
    "sparse-or-pieces",
    "build no entry for every pair: use a sparse tensor if most are zero, and else some rows at a time",
)
STORE_ON_THE_HOST = FixKind("store-on-the-host", "keep {name} on the host, and move only what a step uses to the GPU")
SHRINK_THE_LAYER = FixKind(
    "shrink-the-layer", "make {name} smaller: pool or narrow what goes into it", cost="a change to the model"
)
SHRINK_THE_TABLE = FixKind(
    "shrink-the-table", "give {name} fewer rows, by hashing rare ids, or fewer columns", cost="a change to the model"
)
SPARSE_GRADIENTS = FixKind(
    "sparse-gradients",
    worded(
        "give {name} sparse gradients",
        script("sparse=True", "where it is built"),
        caveat="step it with plain SGD, which keeps no state for it",
    ),
    cost="another optimizer for it",
)
