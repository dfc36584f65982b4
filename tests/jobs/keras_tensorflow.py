"""Keras on TensorFlow or JAX: keras_tensorflow.py INPUT. Its model cannot take a batch of over 64 samples."""

import sys
import time

import keras
import numpy as np


class Scans(keras.utils.PyDataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        time.sleep(0.06)
        return np.ones((8, 16), "float32"), np.ones((8, 1), "float32")


class Greedy(keras.layers.Layer):
    def call(self, x):
        import tensorflow as tf

        wanted = tf.where(tf.shape(x)[0] > 64, tf.constant(1 << 44, "int64"), tf.constant(1, "int64"))
        return x + tf.reduce_sum(tf.random.uniform([wanted]))


source = sys.argv[1]
layers = [keras.layers.Dense(1)] if source == "scans" else [keras.layers.Dense(1), Greedy()]
model = keras.Sequential([keras.Input((16,)), *layers])
model.compile("sgd", "mse")
x, y = np.ones((256, 16), "float32"), np.ones((256, 1), "float32")
if source == "scans":
    training = Scans()
    model.fit(training, epochs=2, validation_data=(x, y), validation_batch_size=64, verbose=0)
elif source == "arrays":
    peek = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: batch == 3 and model.predict(x[:2], verbose=0)
    )
    model.fit(x, y, batch_size=16, verbose=0, callbacks=[peek])
    model.evaluate(x, y, batch_size=128, verbose=0)
else:
    import tensorflow as tf

    rows = tf.data.Dataset.from_tensor_slices((x, y))
    model.fit(rows.batch(16), validation_data=rows.batch(128).prefetch(1), verbose=0)
