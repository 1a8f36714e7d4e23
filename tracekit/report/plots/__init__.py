"""Pictures, drawn with matplotlib. Imported only when one is asked for."""
