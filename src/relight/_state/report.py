"""The report that a restore or a resume returns to the user."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Restored:
    """What a restore did. `relight.restore` and `Checkpointer.resume` return one.

    Attributes:
        step: The step at which the checkpoint was saved. It is 0 in a new run, and if the checkpoint doesn't say.
        epoch: The epoch that was saved with the checkpoint, or 0 if there is none.
        path: The checkpoint that was read, or None in a new run.
        missing: The paths in the live state that nothing filled, such as "model/head.weight".
        unexpected: The paths in the checkpoint that nothing in the live state took.
        exact: True if everything that was asked for came back as it was, and no check found a reason why training
            would go on differently. State that no component offers is beyond those checks: `relight check` finds it.
        notes: Sentences that say why the restore is not exact, and which config values and hyperparameters
            differ between the checkpoint and the live state.

    Example:
        relight.save({"model": model}, "pretrained")
        model.append(torch.nn.Linear(1, 3))
        restored = relight.restore({"model": model}, "pretrained", strict=False)
        print(restored.missing)  # ['model/2.weight', 'model/2.bias']
        if not restored.exact:
            print(*restored.notes, sep="; ")
    """

    step: int = 0
    epoch: int = 0
    path: str | None = None
    missing: list[str] = dataclasses.field(default_factory=list)
    unexpected: list[str] = dataclasses.field(default_factory=list)
    exact: bool = True
    notes: list[str] = dataclasses.field(default_factory=list)


Restored.__module__ = "relight"
