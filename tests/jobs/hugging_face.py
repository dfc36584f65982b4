"""A small BERT under Hugging Face's Trainer, on texts that take a while to read. With options, it parses them."""

import sys
import time

import torch
from transformers import BertConfig, BertForSequenceClassification, HfArgumentParser, Trainer, TrainingArguments


class Reviews(torch.utils.data.Dataset):
    def __len__(self):
        return 320

    def __getitem__(self, index):
        time.sleep(0.02)
        return {"input_ids": torch.randint(100, (16,)), "labels": index % 2}


def main():
    if len(sys.argv) > 1:
        (arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
    else:
        arguments = TrainingArguments(
            "out", per_device_train_batch_size=8, num_train_epochs=1, save_strategy="no", report_to=[]
        )
    config = BertConfig(
        vocab_size=100, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    trainer = Trainer(BertForSequenceClassification(config), arguments, train_dataset=Reviews())
    trainer.train()


if __name__ == "__main__":
    main()
