"""A script that is written for `wandb agent`, and knows nothing of tunecli."""

import wandb
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

wandb.init(project="digits", config={"epochs": 5, "learning_rate": 1e-3, "width": 32})
config = wandb.config

images, labels = load_digits(return_X_y=True)
train_images, val_images, train_labels, val_labels = train_test_split(
    images / 16, labels, random_state=0
)
model = MLPClassifier([config.width], learning_rate_init=config.learning_rate)
for epoch in range(config.epochs):
    model.partial_fit(train_images, train_labels, classes=range(10))
    wandb.log({"epoch": epoch, "val_accuracy": model.score(val_images, val_labels)})
wandb.finish()
