"""Predictions: a capture's timeline transformed by a change of settings, and its peak found again."""
