"""How ranks work together. Start with `world.py`, which explains worlds, meetings and rounds.

- `world.py`: the `World` and the `Meeting`, through which saves and restores coordinate.
- `rounds.py`: the keys and the waiting behind one round of a meeting.
- `channel.py`: what a process keeps about one group's store, from one meeting to the next.
- `votes.py`: agreeing on the step at which to save, without waiting.
- `byte_pipe.py`: sending a checkpoint's bytes from rank 0 to the others.
- `host_links.py`: connections between the ranks of one host, over which they share what they read.
- `lines.py`: connections between any two ranks, over which nodes read each other's files.
- `store_line.py`: such a connection through the store, for hosts between which gloo can't connect.
- `pulses.py`: telling a dead host from a busy one.
- `collectives.py`: the collectives behind `relight.distributed`. Only these use the training group itself.
- `marking.py`: finding out where each rank's piece of a tensor lies, for `mark_sharded`.
- `wording.py`: the sentences of a `RankError`.
"""
