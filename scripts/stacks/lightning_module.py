import lightning
import torch
import torchvision
from photos import BATCH, CLASSES, EPOCHS, photos
from torch.utils.data import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        on_gpu = torch.cuda.is_available()
        self.net = torchvision.models.resnet18(num_classes=CLASSES) if on_gpu else torchvision.models.squeezenet1_1()

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


training = DataLoader(photos("train"), BATCH, shuffle=True)
held_out = DataLoader(photos("val"), BATCH)
lightning.Trainer(max_epochs=EPOCHS, logger=False).fit(Classifier(), training, held_out)
