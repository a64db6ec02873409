"""The runner's side of running trials: the local process pool and the Ray cluster executor."""
