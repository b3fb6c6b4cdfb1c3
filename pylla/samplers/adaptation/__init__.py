"""Tuning of a sampler's step size and mass matrix during the warm-up."""
