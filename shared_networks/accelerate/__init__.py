"""Optimizations that are applied to an existing network or loss. They change results only by rounding error."""

from shared_networks.accelerate.inference import freeze
from shared_networks.accelerate.mutation_loss import FastMutationLoss
from shared_networks.accelerate.training import accelerate_training

__all__ = ["FastMutationLoss", "accelerate_training", "freeze"]
