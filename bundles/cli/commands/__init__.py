"""The commands of `medseg`, by topic. The docstring of each command is its help text."""
