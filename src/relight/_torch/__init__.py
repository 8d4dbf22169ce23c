"""Devices, sharding and wrappers. Every use of a private torch API is in this package."""
