"""The network of a training run, and its initial weights."""

import torch
from torch import Tensor, nn

from bundles.config.context import WorkflowContext
from bundles.config.provenance import find_custom_network_key
from bundles.engines.run_config import RunConfig
from bundles.models.factory import build_network
from bundles.models.recipe import Recipe
from bundles.models.store import Model, load_model
from bundles.utils.errors import UserError
from shared_networks.accelerate import accelerate_training

_HEAD_PREFIXES = ("head.", "decoder.head.", "presence.")


def build_training_network(
    recipe: Recipe, class_count: int, context: WorkflowContext, device: torch.device | str
) -> nn.Module:
    """Return the network to train: a custom `network_def`, or else the network of `recipe`.

    It receives its weights when the run starts, so that evaluating a config downloads nothing.

    Args:
        recipe: names the network's class and its arguments.
        class_count: the number of classes, including the background.
        context: the config's `@context`.
        device: the training device.
    """
    custom_key = find_custom_network_key(context.config)
    network = context.resolve_key(custom_key) if custom_key else build_network(recipe, class_count)
    return accelerate_training(network.to(device))


def create_initial_weights(run_config: RunConfig, context: WorkflowContext) -> dict[str, Tensor]:
    """Seed PyTorch, and return the state dict from which a new run starts."""
    metadata = run_config.metadata
    options = run_config.options
    torch.manual_seed(metadata.seed)
    if custom_key := find_custom_network_key(context.config):
        network = context.create_instance(custom_key)
    else:
        network = build_network(metadata.recipe, len(metadata.classes), not options.finetune and options.pretrained)
    if options.finetune:
        _load_parent_weights(network, load_model(str(options.finetune)), metadata.classes)
    return network.state_dict()


def _load_parent_weights(network: nn.Module, parent: Model, classes: tuple[str, ...]) -> None:
    """Load the weights of `parent`. A head that it lacks, or that is for other classes, keeps its initial weights."""
    initial_state = network.state_dict()
    if parent.metadata.classes == classes:
        state = {
            name: value for name, value in initial_state.items() if name.startswith("presence.")
        } | parent.get_state_dict()
    else:
        inherited = {
            name: value for name, value in parent.get_state_dict().items() if not name.startswith(_HEAD_PREFIXES)
        }
        state = initial_state | inherited
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        raise UserError(f"The model to fine-tune does not match this network: {str(error)[:300]}") from error
