"""The Python API, with Ray Tune's names. It uses the same `Experiment` and runner as the CLI."""
