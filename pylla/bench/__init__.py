"""Benchmarks of pylla's ops and methods, and scaling studies: `python -m pylla bench`."""
