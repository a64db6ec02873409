"""Data types and pure functions that every other package uses."""
