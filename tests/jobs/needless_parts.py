"""Generates, runs a frozen teacher and recomputes, on padded batches. It prints a checksum of its weights."""

import json

import torch
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
torch.set_num_threads(1)
sizes = {"vocab_size": 100, "n_head": 2, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
model, teacher = (GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=width, **sizes)) for width in (32, 64))
model.gradient_checkpointing_enable()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
texts = [
    {"input_ids": torch.arange(1, 17), "attention_mask": (torch.arange(16) >= n % 4 * 2).long()} for n in range(128)
]
for batch in DataLoader(texts, 4):
    ids = model.generate(**batch, max_new_tokens=6, do_sample=True)
    with torch.no_grad():
        targets = teacher(ids).logits
    (model(ids).logits - targets).square().mean().backward()
    optimizer.step()
print(json.dumps(float(sum(one.sum() for one in model.parameters()).detach())))
