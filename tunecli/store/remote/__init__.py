"""An experiment's copy in object storage. `upload` writes it, and `local_copies` reads it."""
