"""The cases that sweep.py measures, in one module per framework."""
