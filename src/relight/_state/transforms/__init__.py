"""`transform=`: shows a checkpoint as the user's functions have changed it, with optimizer state following."""
