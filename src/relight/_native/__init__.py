"""Our own format. This file imports nothing, so that listing checkpoints doesn't import torch."""
