"""The experiment's state machine. It turns messages into events and commands, without I/O."""
