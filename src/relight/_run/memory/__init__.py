"""Snapshots that outlive the process. `relight ls` reads `marker` and `leftovers`, which need no torch."""
