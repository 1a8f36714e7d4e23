"""The fixes that findings and predictions offer."""
