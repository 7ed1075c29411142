"""A script for each figure in the docs. Run them from the root: `python -m benchmarks.A.B`."""
