"""`search_alg: auto`, which chooses the configs and how long each one trains."""
