"""Makes the blocks of the model's state anew for other settings. `rebuild` is the entry point, and calls the rest."""
