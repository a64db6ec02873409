"""Everything that runs in a trial's process or in the fork server."""
