"""Hugging Face's Trainer with relight: `python examples/hf_trainer.py OUTPUT_DIR [STEPS]`.

Stop it at any moment, even with SIGKILL, and run it again. It ends with the weights of a run that was never stopped.
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

import relight


class Counting(torch.utils.data.Dataset):
    """Runs of consecutive tokens. Each time that one is read, a random token of it is hidden."""

    def __len__(self):
        return 64

    def __getitem__(self, index):
        labels = torch.arange(index, index + 8) % 31 + 1
        inputs = labels.clone()
        inputs[torch.randint(8, ())] = 0
        return {"input_ids": inputs, "labels": labels}


def main(output_dir="runs/trainer", steps=100):
    set_seed(0)
    config = GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    args = TrainingArguments(
        output_dir,
        max_steps=int(steps),
        learning_rate=0.01,
        save_steps=5,
        save_total_limit=2,
        logging_steps=20,
        dataloader_pin_memory=torch.cuda.is_available(),
        report_to="none",
    )
    trainer = relight.transformers.attach(Trainer(GPT2LMHeadModel(config), args, train_dataset=Counting()))
    trainer.train(resume_from_checkpoint=True)  # It starts afresh if the run is new.
    print(f"Finished at step {trainer.state.global_step}. {relight.open(output_dir).path} opens with from_pretrained.")


if __name__ == "__main__":
    main(*sys.argv[1:])
