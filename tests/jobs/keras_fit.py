"""Keras 3 on torch, with a PyDataset whose batches take a while to read."""

import time

import keras
import numpy as np


class Scans(keras.utils.PyDataset):
    def __init__(self, batches, **kwargs):
        super().__init__(**kwargs)
        self.batches = batches

    def __len__(self):
        return self.batches

    def __getitem__(self, index):
        time.sleep(0.1)
        return np.ones((8, 16), "float32"), np.ones((8, 1), "float32")


model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
training = Scans(48)
validation = Scans(2)
model.fit(training, validation_data=validation, verbose=0)
