"""The command line: one file a command, and the status table."""
