"""Fits a small network to a synthetic function. Nothing here refers to the tuner."""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset


class Regressor(lightning.LightningModule):
    def __init__(self, lr, width):
        super().__init__()
        self.lr = lr
        self.network = torch.nn.Sequential(
            torch.nn.Linear(2, width), torch.nn.Tanh(), torch.nn.Linear(width, 1)
        )

    def compute_loss(self, batch):
        inputs, targets = batch
        return torch.nn.functional.mse_loss(self.network(inputs), targets)

    def training_step(self, batch):
        loss = self.compute_loss(batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.compute_loss(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


def make_loader(row_count, seed):
    inputs = torch.randn(row_count, 2, generator=torch.Generator().manual_seed(seed))
    targets = inputs[:, :1].sin() + inputs[:, 1:] / 2
    return DataLoader(TensorDataset(inputs, targets), batch_size=32)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--out", default="checkpoints")
    parser.add_argument("--resume")
    arguments = parser.parse_args()
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=20,
        logger=False,
        callbacks=[ModelCheckpoint(arguments.out, save_last=True)],
    )
    model = Regressor(arguments.lr, arguments.width)
    trainer.fit(
        model, make_loader(256, seed=0), make_loader(64, seed=1), ckpt_path=arguments.resume
    )


if __name__ == "__main__":
    main()
