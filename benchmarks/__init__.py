"""Measurements of tracekit. docs/measurements.md gives the commands and the current figures."""
