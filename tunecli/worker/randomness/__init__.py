"""Seeding a trial's random generators, and continuing their streams after a restore."""
