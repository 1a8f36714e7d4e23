"""Culprits that are read from the recorder's account of who holds each block."""
