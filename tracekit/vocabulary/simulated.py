"""How a simulated history marks its phases, and the labels of the blocks whose purpose a simulation knows."""

from __future__ import annotations

from tracekit.vocabulary import categories, phases
from tracekit.vocabulary.frames import Frame, Kind
from tracekit.vocabulary.labels import Label, Role, Scaling

# A block with no Python stack has one of these frames, from which its phase is found as in any other capture.
PHASE_FRAMES = {
    phases.FORWARD: Frame(Kind.MODULE, "model"),
    phases.BACKWARD: Frame(Kind.OPERATOR, "autograd::engine::evaluate_function"),
    phases.OPTIMIZER: Frame(Kind.ANNOTATION, "Optimizer.simulated"),
}

# A dry run gives these.
WEIGHT = Label("simulated.weight", categories.PARAMETER, Role.BUILT_WEIGHT)
INPUT = Label("simulated.input", categories.INPUT)
WORKSPACE = Label("simulated.workspace", categories.WORKSPACE)
GRADIENT = Label("simulated.gradient", categories.GRADIENT, Role.WEIGHT_GRADIENT)
SAVED_WEIGHT_COPY = Label("simulated.saved-weight-copy", categories.ACTIVATION, Role.WEIGHT_CAST, Scaling.WEIGHTS)
WEIGHT_SCRATCH = Label("simulated.weight-scratch", categories.TEMPORARY, own_scaling=Scaling.WEIGHTS)
SCRATCH = Label("simulated.scratch", categories.TEMPORARY)

# The predictor makes the blocks that have these, for what a dry run leaves out: the ranks, ZeRO, FSDP and the like.
WEIGHT_SHARD = Label("simulated.weight-shard", categories.PARAMETER)
MASTERS = Label("simulated.masters", categories.MASTER_WEIGHT)
OPTIMIZER_STATE = Label("simulated.optimizer-state", categories.OPTIMIZER_STATE)
GRADIENT_SHARD = Label("simulated.gradient-shard", categories.GRADIENT, Role.GRADIENT_SHARD, Scaling.SHARD)
OUTPUT_GRADIENT = Label("simulated.output-gradient", categories.GRADIENT)
GATHERED = Label("simulated.gathered", categories.PARAMETER_GATHERED)
GATHER_BUFFER = Label("simulated.gather-buffer", categories.COMM_BUFFER, Role.GATHER_BUFFER, Scaling.GATHERING)
BUCKET = Label("simulated.bucket", categories.COMM_BUFFER, Role.BUCKET, Scaling.BUCKETS)
WHOLE_BUCKETS = Label("simulated.whole-buckets", categories.COMM_BUFFER, own_scaling=Scaling.BUCKETS)
REDUCTION = Label("simulated.reduction", categories.COMM_BUFFER, Role.REDUCTION_COPY)
STAGING = Label("simulated.staging", categories.COMM_BUFFER)
SETUP_SCRATCH = Label("simulated.setup-scratch", categories.TEMPORARY, Role.WRAPPER_SCRATCH, Scaling.FIXED)
STEP_SCRATCH = Label("simulated.step-scratch", categories.TEMPORARY, Role.OPTIMIZER_SCRATCH, Scaling.SHARD)
SAVED = Label("simulated.saved", categories.ACTIVATION, Role.SAVED)

LABELS = tuple(value for value in list(globals().values()) if isinstance(value, Label))
