"""The side of `relight check` inside the user's script. A `Checkpointer` reports to it if this variable is set."""

VARIABLE = "RELIGHT_CHECK"
