"""What relight knows of torch: devices, generators, sharding, wrappers, optimizers and loaders.

Code that needs a private torch API belongs here, so that this is the place to look when a new torch breaks something.
"""
