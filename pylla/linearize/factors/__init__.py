"""The factored Jacobian: its terms, their reductions, and the packed form for Gram kernels."""
