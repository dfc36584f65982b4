"""A LightningModule with a DataModule, whose samples take a while to read."""

import time

import lightning
import torch
from torch.utils.data import DataLoader


class Photos(torch.utils.data.Dataset):
    def __len__(self):
        return 320

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.randn(16), torch.randn(1)


class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(Photos(), batch_size=8)


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(16, 1)

    def training_step(self, batch, index):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


if __name__ == "__main__":
    trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(Regressor(), Data())
