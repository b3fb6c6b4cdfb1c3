"""Solvers in function space, under a network's tangent kernel."""
