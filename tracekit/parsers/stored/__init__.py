"""The JSON of `tracekit analyze`, read back as one side of a diff."""
