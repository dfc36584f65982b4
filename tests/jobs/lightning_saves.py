"""A Lightning script that logs into argv[1] and overwrites the checkpoints there."""

import sys
import time

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self, width=16):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(width, 1)

    def training_step(self, batch, index):
        inputs, targets = batch
        loss = torch.nn.functional.mse_loss(self.layer(inputs), targets)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Rows(TensorDataset):
    def __getitem__(self, index):
        time.sleep(0.002)  # so that tune has something to try
        return super().__getitem__(index)


def main():
    output = sys.argv[1]
    checkpoints = ModelCheckpoint(output, every_n_train_steps=35, save_last=True, enable_version_counter=False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=80,
        callbacks=[checkpoints],
        logger=CSVLogger(output, flush_logs_every_n_steps=10),
        log_every_n_steps=5,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Regression(), DataLoader(Rows(torch.randn(2048, 16), torch.randn(2048, 1)), batch_size=8))


if __name__ == "__main__":
    main()
