"""The `medseg` commands that do more than run a config."""
