"""Loaders that know where they are, and go on from there after a restore."""
