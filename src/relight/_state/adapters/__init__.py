"""One adapter for each kind of live component. `_api/adapter_table.py` lists them in the order they are asked."""
