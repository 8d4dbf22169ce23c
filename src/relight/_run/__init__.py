"""The `Checkpointer`: its schedule, retention, signals, and the places where a run is kept."""
