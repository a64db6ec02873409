"""A two-layer network in numpy, on scikit-learn's handwritten digits."""

import numpy as np
from sklearn.datasets import load_digits

import tunecli


class Digits(tunecli.Trainable):
    def setup(self, config):
        images, labels = load_digits(return_X_y=True)
        permutation = np.random.default_rng(0).permutation(len(labels))
        self.images = images / 16 - 0.3
        self.labels = labels
        self.validation_indices = permutation[:450]
        self.training_indices = permutation[450:]
        self.hidden = np.random.normal(0, 0.2, (64, 64))
        self.output = np.random.normal(0, 0.1, (64, 10))

    def step(self):
        permutation = np.random.default_rng(self.iteration).permutation(self.training_indices)
        for batch in np.array_split(permutation, len(permutation) // self.config["batch_size"]):
            self.train_batch(self.images[batch], self.labels[batch])
        _, logits = self.forward(self.images[self.validation_indices])
        accuracy = np.mean(logits.argmax(axis=1) == self.labels[self.validation_indices])
        return {"accuracy": float(accuracy), "lr": self.config["lr"]}

    def forward(self, images):
        features = np.maximum(images @ self.hidden, 0)
        return features, features @ self.output

    def train_batch(self, images, labels):
        features, logits = self.forward(images)
        exp_logits = np.exp(logits - logits.max(axis=1, keepdims=True))
        error = (exp_logits / exp_logits.sum(axis=1, keepdims=True) - np.eye(10)[labels]) / len(
            labels
        )
        self.hidden -= self.config["lr"] * images.T @ (error @ self.output.T * (features > 0))
        self.output -= self.config["lr"] * features.T @ error

    def save_checkpoint(self, checkpoint_dir):
        return {"hidden": self.hidden, "output": self.output}

    def load_checkpoint(self, checkpoint):
        self.hidden = checkpoint["hidden"]
        self.output = checkpoint["output"]

    def reset_config(self, config):
        """Apply the mutated `config` without starting a new process."""
        self.config = config
        return True
