"""The runner: the loop that connects engines, the executor, the store and observers."""
