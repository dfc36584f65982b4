import torch
from photos import BATCH, CLASSES, EPOCHS, SIDE, photos
from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification


def collate(rows):
    return {"pixel_values": torch.stack([x for x, _ in rows]), "labels": torch.tensor([y for _, y in rows])}


sizes = {"hidden_size": 96, "num_hidden_layers": 4, "num_attention_heads": 3, "intermediate_size": 384}
model = ViTForImageClassification(ViTConfig(image_size=SIDE, num_labels=CLASSES, **sizes))
arguments = TrainingArguments(
    "out", per_device_train_batch_size=BATCH, num_train_epochs=EPOCHS, eval_strategy="epoch", save_strategy="epoch"
)
Trainer(model, arguments, collate, photos("train"), photos("val")).train()
