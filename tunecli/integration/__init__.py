"""Callbacks that report a training library's metrics and checkpoints. One module per library."""
