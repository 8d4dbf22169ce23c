"""The side of `relight check` that runs inside the user's script.

The command runs the script three times: unbroken, stopped at a step, and resumed from there. In each run a `Probe`
logs a digest of the state at every step, and the command, in `_cli/check`, compares the logs.
"""

# The environment variable that holds the command's `Instructions` as JSON. If it is set, `Checkpointer`s get a probe.
VARIABLE = "RELIGHT_CHECK"
