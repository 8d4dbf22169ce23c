"""Readers for the files that other tools are built on: what `torch.save` writes, and safetensors."""
