"""Tracing a forward pass, matching its operations to layer rules, and verifying the result."""
