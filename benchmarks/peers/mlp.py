from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier


def train(config):
    images, labels = load_digits(return_X_y=True)
    images = images / 16
    model = MLPClassifier([64], learning_rate_init=1e-3 + config["x"] / 100, random_state=0)
    for _ in range(config["results"]):
        model.partial_fit(images[:1400], labels[:1400], classes=range(10))
        yield {"score": model.score(images[1400:], labels[1400:])}
