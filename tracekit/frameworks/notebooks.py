"""IPython and Jupyter, which keep objects alive that the user's own code has let go of."""

from tracekit.frameworks.framework import Framework, Patterns, Signature
from tracekit.vocabulary.edits import made_by, script

FILES = r"(^|/)(IPython|ipykernel)/"

FRAMEWORK = Framework(
    name="IPython",
    signature=Signature(file=FILES),
    patterns=Patterns(library_files=FILES, plumbing_files=FILES),
    spellings={
        # del and %reset both leave the last results that were shown, in a namespace that IPython hides.
        "release-trials": made_by(
            *(
                script(line, "in a cell, before the next is built< at {line}>")
                for line in ("%xdel model", "%reset -f out", "gc.collect()")
            ),
            caveat="do likewise for the optimizer: a notebook keeps whatever a cell has shown",
        ),
    },
)
