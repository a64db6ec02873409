"""A training script: softmax regression on scikit-learn's digits. It never uses tunecli."""

import argparse
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--shuffle", action="store_true")
    parser.add_argument("--epochs", type=int, default=27)
    parser.add_argument("--out", type=Path, default=Path("out"), help="where the model is saved")
    parser.add_argument("--resume", action="store_true", help="continue from the model in --out")
    return parser.parse_args()


def train_epoch(weights, x, y, args):
    indices = np.random.permutation(len(x)) if args.shuffle else np.arange(len(x))
    for batch in np.array_split(indices, len(x) // args.batch_size):
        scores = x[batch] @ weights
        exp_scores = np.exp(scores - scores.max(axis=1, keepdims=True))
        error = exp_scores / exp_scores.sum(axis=1, keepdims=True) - np.eye(10)[y[batch]]
        weights -= args.lr * x[batch].T @ error / len(batch)


def main():
    args = parse_args()
    x, y = load_digits(return_X_y=True)
    x = x / 16
    held_out = np.arange(len(x)) % 4 == 0
    model = args.out / "model.npz"
    args.out.mkdir(parents=True, exist_ok=True)

    weights = 0.1 * np.random.randn(64, 10)
    last_epoch = 0
    if args.resume and model.exists():
        with np.load(model) as saved:
            weights = saved["weights"]
            last_epoch = int(saved["epoch"])

    for epoch in range(last_epoch + 1, args.epochs + 1):
        train_epoch(weights, x[~held_out], y[~held_out], args)
        accuracy = np.mean((x[held_out] @ weights).argmax(axis=1) == y[held_out])
        print(f"epoch {epoch}: accuracy {accuracy:.4f}")
        np.savez(args.out / "next.npz", weights=weights, epoch=epoch)
        (args.out / "next.npz").replace(model)


if __name__ == "__main__":
    main()
