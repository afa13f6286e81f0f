"""Converting the configs and model metadata that earlier releases stored."""
