"""Markov chain transitions that use the exact log-density."""
