"""How long a save stalls Hugging Face's Trainer: stock, with `attach`, and with `attach(overlap=True)`."""

import argparse
import contextlib
import gc
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import relight.transformers
from benchmarks import report
from benchmarks.workloads import sync

WAYS: dict[str, dict[str, Any] | None] = {"stock": None, "relight": {}, "relight, overlap": {"overlap": True}}


class Stalls(transformers.TrainerCallback):
    """Times the two places where a save can hold training up: after an update, and before the next optimizer's step.

    It has no `on_save`, for which relight would wait until the files are finished.
    """

    def __init__(self, every: int, run: Path, rest: float) -> None:
        self.seconds: list[float] = []
        self._every = every
        self._run = run
        self._rest = rest
        self._follows_save = False
        self._mark = 0.0

    def on_train_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
        # Hooks on one optimizer run after the global one in which `overlap` waits.
        optimizer.optimizer.register_step_pre_hook(lambda *_: self._add_wait())

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._mark = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._follows_save = state.global_step % self._every == 0
        if self._follows_save:  # In a real run, the last save has long been written by now.
            time.sleep(self._rest)
            with contextlib.suppress(FileNotFoundError):  # It may still be pruning.
                sync(self._run, evict=True)
        self._mark = time.perf_counter()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self._follows_save:
            self.seconds.append(time.perf_counter() - self._mark)

    def _add_wait(self) -> None:
        if self._follows_save:
            self.seconds[-1] += time.perf_counter() - self._mark


def measure(options: dict[str, Any] | None, run: Path, width: int, saves: int, rest: float) -> dict[str, float]:
    transformers.set_seed(0)
    config = transformers.GPT2Config(n_embd=width, n_layer=7, n_head=4, n_positions=128)
    model = transformers.GPT2LMHeadModel(config)
    tokens = torch.randint(config.vocab_size, (128,))
    every = 2
    args = transformers.TrainingArguments(
        str(run),
        max_steps=saves * every + 1,
        save_steps=every,
        save_total_limit=1,
        per_device_train_batch_size=1,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to="none",
    )
    stalls = Stalls(every, run, rest)
    examples = [{"input_ids": tokens, "labels": tokens}] * args.max_steps
    trainer = transformers.Trainer(model, args, train_dataset=examples, callbacks=[stalls])
    trainer.remove_callback(transformers.PrinterCallback)
    if options is not None:
        relight.transformers.attach(trainer, **options)
    trainer.train()
    size = 3 * sum(parameter.nbytes for parameter in model.parameters())  # with AdamW's two moments
    return {"bytes": size, "first": stalls.seconds[0], "later": statistics.median(stalls.seconds[1:])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=768, help="of the model; the default gives 1.06 GB of state")
    parser.add_argument("--saves", type=int, default=4)
    parser.add_argument("--rest", type=float, default=6, help="seconds before each save, for the last one to end")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    figures = {}
    for way, options in WAYS.items():
        with tempfile.TemporaryDirectory() as folder:
            figures[way] = measure(options, Path(folder), arguments.width, arguments.saves, arguments.rest)
        gc.collect()
    stock = figures["stock"]
    print(f"{stock['bytes'] / 1e9:.2f} GB{'':12}{'first save':>12}{'later saves':>13}{'of stock':>10}")
    for way, stall in figures.items():
        print(f"{way:19}{stall['first']:11.3f}s{stall['later']:12.3f}s{stall['later'] / stock['later']:10.2f}")
    report.record("trainer", figures)


if __name__ == "__main__":
    main()
