"""The user's model: its uncertain weights, calling convention, precision and fingerprint."""
