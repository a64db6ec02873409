"""The experiment directory: its journal, result files, checkpoints and remote copy."""
