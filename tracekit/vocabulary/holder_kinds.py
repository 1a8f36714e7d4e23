"""The words in which a walk of the live process describes a holder. They are stored in sidecars."""

# These say what a holder has.
TENSORS = "tensors"
GRAPH = "graph"  # Tensors that autograd saved, behind the holder's own.
WEIGHTS = "weights"
BUFFERS = "buffers"
GRADIENTS = "gradients"
OPTIMIZER_STATE = "optimizer_state"
OF_A_MODEL = (WEIGHTS, BUFFERS, GRADIENTS, OPTIMIZER_STATE)

# These say how the job can get at it.
NAMED = "named"
UNNAMED = "unnamed"
GARBAGE = "garbage"

# These say what is done with weights.
TRAINED = "trained"
UNSTEPPED = "unstepped"  # They get gradients, and no optimizer steps them.
FROZEN = "frozen"
