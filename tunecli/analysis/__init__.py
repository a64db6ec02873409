"""Reads, ranks and plots the results of tunecli and Ray Tune. Never writes to an experiment."""
