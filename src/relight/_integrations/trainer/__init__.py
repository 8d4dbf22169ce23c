"""What is behind `relight.transformers.attach`.

`hooks.py` holds every private name of Trainer's, and hands each `train()` call to a `Session`. *Stock* is said of
Trainer without relight, and of the checkpoints that it writes.
"""
