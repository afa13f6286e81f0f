"""Overlays, previews and training curves."""
