"""Prints what a job trained on: the samples of each epoch, and how many differed after their augmentation."""

import json
import zlib


class Tally:
    def __init__(self):
        self.epochs, self.checksums = {}, set()

    def add(self, epoch, numbers, tensors):
        self.epochs.setdefault(epoch, []).extend(map(int, numbers))
        self.checksums.update(zlib.crc32(tensor.flatten()[:4096].numpy().tobytes()) for tensor in tensors)

    def print(self):
        print(json.dumps({"epochs": list(map(sorted, self.epochs.values())), "distinct": len(self.checksums)}))
