"""Scripts for those who work on tracekit."""
