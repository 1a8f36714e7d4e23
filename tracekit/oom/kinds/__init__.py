"""The general kinds of failure. Each is read from the account of holders, and chooses its own fix."""
