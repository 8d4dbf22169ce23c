"""Translates between the keys of a live model and those that its library's `save_pretrained` writes.

The rules are the libraries' own, run on lazy tensors. A library is used only if the live model is one of its classes,
so none is ever imported for a model that didn't import it. Each has a module here, and a line in `libraries.py`.
"""
