"""Fixes that name the user's variable that holds the memory. `at` is a line of their code, with its text if known."""

from tracekit.fix_catalogue.fix import FixKind

# These make a variable release its tensors.
KEEP_A_NUMBER = FixKind("keep-a-number", "give {name} no graph: add .detach(), or .item() for a number<, at {at}>")
KEEP_DETACHED = FixKind("keep-detached", "give {name} tensors without their graphs: add .detach()<, at {at}>")
KEEP_DETACHED_ON_THE_HOST = FixKind(
    "keep-detached-on-the-host", "give {name} copies on the host, without their graphs: add .detach().cpu()<, at {at}>"
)
CUT_THE_RETAINED_GRAPH = FixKind(
    "cut-the-retained-graph",
    "carry only a .detach() of {name} into the next step, and drop retain_graph=True<, at {at}>",
    cost="gradients that stop at each step's start",
)
BACKWARD_EACH_TERM = FixKind(
    "backward-each-term",
    "if {name} sums losses, call backward() on each as it is made, scaled as in the sum, and keep only its number"
    "<, at {at}>",
)
CHECKPOINT_THE_LOOP = FixKind(
    "checkpoint-the-loop",
    "recompute what {name} saves: from torch.utils.checkpoint import checkpoint, and run each stretch of the loop as "
    "checkpoint(stretch, x, use_reentrant=False)<; the loop adds to it at {at}>",
    cost="about a third more compute",
)
NO_GRAPH_OF_GRADIENTS = FixKind(
    "no-graph-of-gradients",
    "the gradients in {name} have graphs of their own: drop create_graph=True from backward, or take second "
    "derivatives with torch.autograd.grad",
)
REMOVE_HOOKS = FixKind("remove-hooks", "register each hook in {name} once, or call remove() on its handle after use")
KEEP_A_COPY = FixKind("keep-a-copy", "give {name} a copy of each slice: add .clone()<, at {at}>")
KEEP_LESS = FixKind(
    "keep-less",
    "keep {name} off the GPU: store a .cpu() copy or only the figure that you need, or empty it once it is used"
    "<, at {at}>",
)
BOUND_THE_CACHE = FixKind(
    "bound-the-cache", "let the cache {name} keep only its last few entries, or do without it<, at {at}>"
)
KEEP_NO_MODELS = FixKind(
    "keep-no-models",
    "keep one model on the GPU, not one for each entry of {name}: share it if they are all the same, and else keep "
    "only a finished one's score, with its weights on the host or on disk<, at {at}>",
)
FORGET_SHOWN = FixKind(
    "forget-shown",
    # %reset leaves the last results that were shown, in a namespace that IPython hides.
    "a notebook keeps whatever a cell has shown: run %reset -f out, get_ipython().user_ns_hidden.clear() and "
    "gc.collect(), and end such cells with a semicolon",
)
COLLECT_GARBAGE = FixKind(
    "collect-garbage", "call gc.collect() once you have let go of each, before the next is made< at {line}>"
)
DELETE_VARIABLES = FixKind(
    "delete-variables", "let go once you are done with it< and before {line}>: del {names}, or set it to None"
)
LOOK_AT_HOLDER = FixKind("look-at-holder", "see whether {name}, the largest holder, can be smaller or on the host")
KEEP_ONLY_THE_MESSAGE = FixKind("keep-only-the-message", "give {name} the error's text, and not the error<, at {at}>")
RETRY_OUTSIDE_THE_HANDLER = FixKind(
    "retry-outside-the-handler", "leave the except block before you try again, and keep no variable for the error"
)
CLEAR_THE_LAST_ERROR = FixKind(
    # Before Python 3.13, clearing the error's frames leaves the copies of their variables that showing it made.
    "clear-the-last-error",
    "put another error in its place, by running a cell that divides by zero, and then call gc.collect()",
)

# These concern autograd.
FREEZE = FixKind(
    "freeze", "freeze {name} with .requires_grad_(False), and autograd saves nothing for it, as under no_grad"
)
FREEZE_THE_REST = FixKind(
    "freeze-the-rest", "freeze each weight of {name} that the optimizer was not given, with .requires_grad_(False)"
)
TRAIN_MODE = FixKind("train-mode", "call {name}.train() before training< at {line}>, and after each evaluation")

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
    "make-shapes-agree", "make the shapes agree: squeeze or reshape {name} to {shape}<, at {at}>"
)
PAIRS_IN_PIECES = FixKind("pairs-in-pieces", "if you do mean every pair, compute some of the rows at a time")
CHECKPOINTED_PIECES = FixKind(
    "checkpointed-pieces",
    "compute and reduce it some rows at a time, each piece under a checkpoint, or autograd keeps them all: from "
    "torch.utils.checkpoint import checkpoint, and checkpoint(piece, x, use_reentrant=False)<, at {at}>",
    cost="computing it twice",
)
ASK_FOR_LESS = FixKind(
    "ask-for-less", "look for an argument or another call that makes a reduced or a sparse result<, at {at}>"
)
PIECES_IF_INDEPENDENT = FixKind(
    "pieces-if-independent",
    "if its rows do not depend on each other, compute some at a time, and checkpoint each piece that is trained on",
)
SPARSE_OR_PIECES = FixKind(
    "sparse-or-pieces",
    "build no entry for every pair: use a sparse tensor if most are zero, and else some rows at a time<, at {at}>",
)
STORE_ON_THE_HOST = FixKind(
    "store-on-the-host", "keep {name} on the host, and move only what a step uses to the GPU<; it is made at {at}>"
)
SHRINK_THE_LAYER = FixKind(
    "shrink-the-layer", "make {name} smaller: pool or narrow what goes into it<, at {at}>", cost="another model"
)
SHRINK_THE_TABLE = FixKind(
    "shrink-the-table", "give {name} fewer rows, by hashing rare ids, or fewer columns<, at {at}>", cost="another model"
)
SPARSE_GRADIENTS = FixKind(
    "sparse-gradients",
    "give {name} sparse gradients with sparse=True, and step it with plain SGD, which keeps no state for it<, at {at}>",
    cost="another optimizer for it",
)
