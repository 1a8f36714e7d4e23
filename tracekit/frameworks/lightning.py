"""PyTorch Lightning, which runs forward and backward from inside the optimizer's step."""

from __future__ import annotations

from tracekit.frameworks.framework import Framework, Patterns, Signature
from tracekit.vocabulary.edits import made_by, script
from tracekit.vocabulary.frameworks import LIGHTNING

FRAMEWORK = Framework(
    name=LIGHTNING,
    signature=Signature(file=r"(^|/)(lightning/(pytorch|fabric)|pytorch_lightning|lightning_fabric)/"),
    log_marks=("TPU available: ",),
    patterns=Patterns(
        library_files=r"^(lightning\w*|pytorch_lightning)/",
        around_model_files="lightning",
        closure_calls=":(_wrap_)?closure$",
        evaluation_calls=r"lightning/(pytorch/)?loops/(evaluation|prediction)_loop\.py:",
        saving_calls=r"lightning/(pytorch/)?trainer/trainer\.py:save_checkpoint$",
        batch_movers="move_data_to_device|batch_to",
    ),
    spellings={
        "smaller-evaluation-batch": "lower the batch_size of the validation or prediction DataLoader",
        "smaller-micro-batch": (
            "lower the DataLoader's batch_size< from {present}>, and raise accumulate_grad_batches to match"
        ),
        "set-batch": made_by(
            script("batch_size={size}", "in the DataLoader"),
            script("accumulate_grad_batches={steps}", "in the Trainer"),
        ),
    },
)
