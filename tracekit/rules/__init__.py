"""Rules that name memory (`categories`) and rules that draw conclusions (`findings`)."""
