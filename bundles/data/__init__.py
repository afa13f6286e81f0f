"""Labelled cases: finding them in a download, and splitting them without a leak."""
