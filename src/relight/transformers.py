"""Exact, safe, background checkpoints for Hugging Face's `Trainer`. See docs/trainer.md."""

import functools
from typing import Any, TypeVar

from transformers import Trainer
from transformers.utils import is_sagemaker_mp_enabled

from relight._base.errors import UnsupportedValueError
from relight._integrations.attach_options import check_options
from relight._integrations.trainer import hooks
from relight._integrations.trainer.session import Session
from relight._ranks.world import checked_timeout
from relight._storage import locate

__all__ = ["attach"]

T = TypeVar("T")


def attach(trainer: T, **options: Any) -> T:
    """Has a `Trainer` save and resume through relight: in the background, safely against kills, and exactly.

    `output_dir` is the run. Trainer's own arguments still say when to save, how many checkpoints to keep and which is
    best. `train(resume_from_checkpoint=True)` goes on from the newest whole checkpoint, be it relight's or one that
    Trainer wrote before, and starts afresh if there is none. `train()` alone raises `RunConflictError` if `output_dir`
    holds a run. On SIGTERM or SIGUSR1, it saves after the current update and raises `Preempted`.

    Args:
        trainer: A `transformers.Trainer`, or an instance of any subclass. With several ranks, attach on each.
        **options: `background`, `overlap`, `incremental`, `compress`, `mirror`, `memory`, `copies`, `timeout`,
            `on_commit` and `storage_options`, as for `relight.Checkpointer`.

    Returns:
        The same trainer.

    Raises:
        TypeError: `trainer` is not a `Trainer`, or there is no such option.
        ValueError: Its `output_dir` is a URL.
        UnsupportedValueError: It uses DeepSpeed, or this version of transformers lacks a method that relight needs.

    Example:
        import transformers

        config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1)
        examples = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
        args = transformers.TrainingArguments("runs/trainer", max_steps=4, save_steps=2)
        trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), args, train_dataset=examples)
        relight.transformers.attach(trainer, mirror="mirrors/trainer")
        trainer.train(resume_from_checkpoint=True)
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"attach takes a transformers.Trainer, not {type(trainer).__name__}")
    check_options(options, "Trainer")
    if options.get("mirror") is not None:
        locate(options["mirror"], options.get("storage_options"))  # It raises now, and not when training begins.
    if "timeout" in options:
        checked_timeout(options["timeout"])
    if "://" in str(trainer.args.output_dir):
        raise ValueError("Trainer writes into output_dir itself. Name a folder there, and pass the bucket as mirror=.")
    _refuse_engines(trainer)
    hooks.install(trainer, functools.partial(Session, options=options))
    return trainer


def _refuse_engines(trainer: Any) -> None:
    is_used = {
        "DeepSpeed": trainer.is_deepspeed_enabled or trainer.args.deepspeed,
        "XLA's FSDP": getattr(trainer, "is_fsdp_xla_enabled", False),
        "SageMaker's model parallelism": is_sagemaker_mp_enabled(),
    }
    for engine in filter(is_used.get, is_used):
        raise UnsupportedValueError(
            f"{engine} keeps the weights and the optimizer's state inside its own engine, so relight can't save this "
            "Trainer. Train without attach, or with DDP or torch's FSDP."
        )
