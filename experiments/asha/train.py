"""A small network on scikit-learn's handwritten digits. It needs no checkpoints to be pruned."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier


def train(config):
    images, labels = load_digits(return_X_y=True)
    x_train, x_valid, y_train, y_valid = train_test_split(images / 16, labels, random_state=0)
    model = MLPClassifier(
        (config["width"],), alpha=config["alpha"], learning_rate_init=config["lr"], batch_size=64
    )
    while True:
        model.partial_fit(x_train, y_train, classes=range(10))
        yield {"accuracy": model.score(x_valid, y_valid)}
