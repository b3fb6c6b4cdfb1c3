"""Training data: batches of rows, their checked targets, and their Jacobians."""
