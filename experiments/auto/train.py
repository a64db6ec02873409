"""A small network on scikit-learn's handwritten digits, with checkpoints so that it can pause."""

import pickle
import tempfile
from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import tunecli


def train(config):
    images, labels = load_digits(return_X_y=True)
    x_train, x_valid, y_train, y_valid = train_test_split(images / 16, labels, random_state=0)
    checkpoint = tunecli.get_checkpoint()
    if checkpoint:
        model = pickle.loads(Path(checkpoint.path, "model.pkl").read_bytes())
    else:
        model = MLPClassifier(
            (config["width"],), alpha=config["alpha"], batch_size=64, **config["optimiser"]
        )
    while True:
        model.partial_fit(x_train, y_train, classes=range(10))
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "model.pkl").write_bytes(pickle.dumps(model))
            tunecli.report(
                {"accuracy": model.score(x_valid, y_valid)},
                checkpoint=tunecli.Checkpoint.from_directory(directory),
            )
