"""A framework that does not exist, written as a real one is: in one module. docs/architecture.md has the recipe."""

from tracekit.frameworks.framework import Framework, Patterns, Signature
from tracekit.frameworks.rule import CategoryRule
from tracekit.vocabulary import categories
from tracekit.vocabulary.labels import Scaling

FRAMEWORK = Framework(
    name="shardwell",
    signature=Signature(file="shardwell/"),
    is_strategy=True,
    patterns=Patterns(library_files="shardwell/", optimizer_calls=r"shardwell/engine\.py:commit$"),
    rules=(
        CategoryRule(
            "shardwell.mailbox",
            categories.COMM_BUFFER,
            "The buffer that shardwell sends gradients from.",
            lambda evidence: evidence.at(r"shardwell/post\.py", "open_mailbox"),
            scaling=Scaling.BUCKETS,
        ),
    ),
    spellings={"checkpointing": "turn on recomputation: shardwell.Engine(recompute=True)"},
)
