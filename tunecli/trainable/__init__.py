"""The API that training code imports: `Trainable`, `report`, `Checkpoint` and the context."""
