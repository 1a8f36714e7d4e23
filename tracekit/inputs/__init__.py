"""From the paths that a user gives to each rank's local files, logs and config."""
