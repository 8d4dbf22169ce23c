"""Reads what DeepSpeed's `engine.save_checkpoint` writes, for ZeRO stages 0 to 3.

`rank_files` finds the files of one save, `partitions` joins the ranks' pieces of each parameter, `optimizer` does the
same for the optimizer's state, `stage_zero` names what stage 0 only numbers, and `folder` makes the components.
"""
