"""A Hugging Face Trainer that saves into argv[1] and deletes the older checkpoints there."""

import sys

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments


class Sentences(torch.utils.data.Dataset):
    def __len__(self):
        return 2048

    def __getitem__(self, index):
        return {"input_ids": (torch.arange(16) + index) % 64, "labels": index % 2}


def main():
    config = BertConfig(vocab_size=64, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    arguments = TrainingArguments(
        output_dir=sys.argv[1],
        max_steps=80,
        save_steps=35,
        save_total_limit=1,
        per_device_train_batch_size=8,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model=BertForSequenceClassification(config), args=arguments, train_dataset=Sentences())
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
