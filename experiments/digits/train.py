"""A small neural network on scikit-learn's digits."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier


def train(config):
    images, labels = load_digits(return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split(images / 16, labels, random_state=0)
    model = MLPClassifier(
        [config["hidden"]], learning_rate_init=config["learning_rate"], alpha=config["alpha"]
    )
    while True:
        model.partial_fit(x_train, y_train, classes=range(10))
        yield {"accuracy": model.score(x_test, y_test), "loss": model.loss_}
