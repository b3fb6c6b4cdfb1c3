"""Helpers that know tensors and devices, but no models."""
