"""Event handlers for MONAI's trainers and evaluators."""
