"""Running a spec's `command` as a trial, and reading its results."""
