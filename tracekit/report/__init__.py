"""Ways of showing a run. Nothing here works anything out."""
