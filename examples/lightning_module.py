"""A Lightning fit that resumes exactly, in the middle of an epoch too. Kill it at any time and run it again.

python examples/lightning_module.py runs/lightning 3
"""

import sys

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import relight


class Regressor(L.LightningModule):
    def __init__(self, width=32):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 1))

    def training_step(self, batch, index):
        inputs, targets = batch
        return nn.functional.mse_loss(self.net(inputs), targets)

    def validation_step(self, batch, index):
        inputs, targets = batch
        self.log("loss", nn.functional.mse_loss(self.net(inputs), targets), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def loader(size, shuffle):
    inputs = torch.randn(size, 8)
    return DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=32, shuffle=shuffle)


def main(directory, epochs):
    L.seed_everything(0)
    best = ModelCheckpoint(directory, monitor="loss")
    latest = ModelCheckpoint(directory, every_n_train_steps=5, save_top_k=0, save_last=True)
    trainer = relight.lightning.attach(L.Trainer(max_epochs=epochs, callbacks=[best, latest], logger=False))
    trainer.fit(Regressor(), loader(256, shuffle=True), loader(64, shuffle=False), ckpt_path="last")

    model = relight.lightning.load_from_checkpoint(Regressor, best.best_model_path)
    print(f"The best model, of width {model.hparams.width}, is in {best.best_model_path}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
