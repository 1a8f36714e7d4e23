"""IPython and Jupyter, which keep objects alive that the user's own code has let go of."""

from tracekit.frameworks.framework import Framework, Patterns, Signature

FILES = r"(^|/)(IPython|ipykernel)/"

FRAMEWORK = Framework(
    name="IPython",
    signature=Signature(file=FILES),
    patterns=Patterns(library_files=FILES, plumbing_files=FILES),
    spellings={
        # del and %reset both leave the last results that were shown, in a namespace that IPython hides.
        "release-trials": (
            "let go of each trial's model and optimizer before building the next< at {line}>: %xdel model, likewise "
            "the optimizer, then %reset -f out and gc.collect(), since a notebook keeps whatever a cell has shown"
        ),
    },
)
