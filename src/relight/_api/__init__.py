"""The calls that work on one checkpoint: `save`, `restore`, `open`, `load` and `convert`."""
