"""Parsing and validation of specs, and their search spaces."""
