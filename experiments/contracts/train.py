"""Softmax regression on handwritten digits, with a contract at each boundary."""

import numpy as np
from sklearn.datasets import load_digits

import tunecli
from tunecli.contracts import ModelSpec, TensorSpec, check_specs

PIXELS = 64
CLASSES = 10


class Classifier(tunecli.Trainable):
    # The runner checks the config before setup(), and the first result when it arrives.
    config_spec = ModelSpec({"lr": float, "batch_size": int})
    result_spec = ModelSpec({"accuracy": float})

    # "b" is free, but has one size in a call: labels of shape (b, 1), which numpy would broadcast
    # into a wrong gradient silently, are an error.
    batch_spec = ModelSpec(
        {"images": TensorSpec("b, pixels", pixels=PIXELS), "labels": TensorSpec("b", dtype=int)}
    )
    errors_spec = TensorSpec("b, classes", classes=CLASSES)

    def setup(self, config):
        images, labels = load_digits(return_X_y=True)
        self.images = images[:1400] / 16
        self.labels = labels[:1400]
        self.test_images = images[1400:] / 16
        self.test_labels = labels[1400:]
        self.weights = np.zeros((PIXELS, CLASSES))

    @check_specs(input_spec="batch_spec", output_spec="errors_spec")
    def compute_errors(self, batch):
        scores = batch["images"] @ self.weights
        exp_scores = np.exp(scores - scores.max(axis=1, keepdims=True))
        return exp_scores / exp_scores.sum(axis=1, keepdims=True) - np.eye(CLASSES)[batch["labels"]]

    def step(self):
        permutation = np.random.permutation(len(self.labels))
        size = self.config["batch_size"]
        for rows in np.split(permutation, range(size, len(permutation), size)):
            batch = {"images": self.images[rows], "labels": self.labels[rows]}
            errors = self.compute_errors(batch)
            self.weights -= self.config["lr"] * batch["images"].T @ errors / len(rows)
        predictions = (self.test_images @ self.weights).argmax(axis=1)
        return {"accuracy": np.mean(predictions == self.test_labels)}
