"""Markov chain transitions that use mini-batch gradients."""
