"""Reads pickles as data. Nothing that one names is imported or called."""
