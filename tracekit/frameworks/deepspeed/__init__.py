"""DeepSpeed 0.9 to 0.20. `definition.py` puts the parts together as one `Framework`.

The three `by_*.py` modules hold its category rules, and `signatures.py` the file names that they share. `config.py`,
`config_keys.py` and `requirements.py` describe its config. `sizing.py` and `host_buffers.py` work out its memory.
"""
