"""Trained models: metadata, storage, network construction and ensembles."""
