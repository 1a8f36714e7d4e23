"""Culprits that a library's stacks prove, and the guesses for captures and logs that name no holders."""
