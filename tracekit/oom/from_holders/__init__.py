"""Finders that need a recording, which names the variable that holds each block and the statement that failed."""
