"""Building the network that a recipe names.

`model.json` is untrusted data, so a recipe selects from a fixed set of classes, and can neither import code nor read
files. The libraries are imported lazily, so that commands that only read metadata start quickly.
"""

import inspect
import re
from importlib import import_module
from typing import Any

from torch import nn

from bundles.models.recipe import CUSTOM, Recipe
from bundles.utils.errors import UserError, create_unknown_name_error

NETWORK_PACKAGE_PREFIX = "shared_networks."

_BUILT_IN_NETWORKS = ("FIFUNet", "FMUnet", "UNet", "smp.Unet")
_DEFAULT_FEATURES = (16, 32, 64, 128, 256)
# Used for the arguments that a MONAI network requires and the recipe omits.
_MONAI_DEFAULTS = {
    "channels": _DEFAULT_FEATURES,
    "strides": (2, 2, 2, 2),
    "backbone": "efficientnet-b0",
    "kernel_size": (3, 3, 3, 3, 3),
    "upsample_kernel_size": (2, 2, 2, 2),
}
_FILE_ARGUMENT_PATTERN = re.compile("pretrain|download|path|url|weights")


def build_network(recipe: Recipe, class_count: int, pretrained: bool | str = False) -> nn.Module:
    """Build the network that `recipe.network` describes.

    Args:
        recipe: provides the network's name and arguments, the input channels and the output type.
        class_count: number of classes, including the background.
        pretrained: True to download the encoder's ImageNet weights, or the path of a file that contains them.
            With False, nothing is downloaded.

    Raises:
        UserError: if the network is custom or unknown, an argument is invalid, or the weights cannot be loaded.
    """
    arguments = dict(recipe.network)
    name = str(arguments.pop("name", None)).removeprefix(NETWORK_PACKAGE_PREFIX)
    encoder = arguments.get("encoder")
    _check_network_name(name)
    if encoder and not str(encoder).replace("_", "").replace(".", "").isalnum():
        raise UserError(f"The network's `encoder` must be the name of a timm model, got {encoder!r}.")
    if recipe.sigmoid_output and class_count != 2:
        raise UserError(f"The recipe key `sigmoid_output` requires one foreground class, got {class_count - 1}.")

    in_channels = recipe.preprocessing.channels
    out_channels = 1 if recipe.sigmoid_output else class_count
    pretrained = pretrained if encoder else False
    try:
        if name.startswith("monai."):
            return _build_monai_network(name, in_channels, out_channels, recipe.sample_size, arguments)
        if name == "smp.Unet":
            return _build_smp_unet(in_channels, out_channels, pretrained, **arguments)
        network_class = getattr(import_module("shared_networks"), name)
        encoder_arguments = {} if name == "UNet" else {"pretrained": pretrained}
        return network_class(in_channels, out_channels, **arguments, **encoder_arguments)
    except Exception as error:
        if pretrained and not isinstance(error, TypeError | ImportError):
            raise UserError(
                f"Could not load the ImageNet weights of {encoder} ({error}). Download them manually and pass the "
                "file with `--pretrained FILE`, or train from random weights with `--pretrained False`."
            ) from error
        raise UserError(f"Could not build the network {recipe.network}: {error}") from error


def get_size_multiple(network: nn.Module) -> int:
    """Return the number of pixels of which the height and width of the network's input must be multiples."""
    return getattr(network, "size_multiple", 32)


def _check_network_name(name: str) -> None:
    """Raise `UserError` unless `name` is a built-in network or one of MONAI's."""
    if name == CUSTOM:
        raise UserError("This model's network comes from a config. Run it with the overlay that it was trained with.")
    if name in _BUILT_IN_NETWORKS:
        return
    monai_networks = _list_monai_networks()
    if name not in monai_networks:
        raise create_unknown_name_error("network", name, [*_BUILT_IN_NETWORKS, *monai_networks])


def _list_monai_networks() -> dict[str, type[nn.Module]]:
    """Return the modules in `monai.networks.nets` by the name that a recipe uses."""
    members = inspect.getmembers(import_module("monai.networks.nets"), inspect.isclass)
    return {f"monai.{name}": member for name, member in members if issubclass(member, nn.Module)}


def _build_monai_network(
    name: str, in_channels: int, out_channels: int, input_size: int, arguments: dict[str, Any]
) -> nn.Module:
    """Build a 2D MONAI network, with defaults for the required arguments that `arguments` omits."""
    network_class = _list_monai_networks()[name]
    parameters = inspect.signature(network_class).parameters
    if "spatial_dims" not in parameters or "out_channels" not in parameters:
        raise TypeError(f"{name} is not a 2D segmentation network: it lacks `spatial_dims` or `out_channels`")
    for key, value in arguments.items():
        if value and _FILE_ARGUMENT_PATTERN.search(key):
            raise TypeError(f"a recipe must not request a file or a download, as the argument {key} does")

    defaults: dict[str, Any] = {
        key: value for key, value in _MONAI_DEFAULTS.items() if _is_required(parameters.get(key))
    }
    if name == "monai.UNet":
        features = arguments.pop("features", arguments.get("channels", _DEFAULT_FEATURES))
        defaults = {"channels": features, "strides": [2] * (len(features) - 1), "num_res_units": 2, "norm": "batch"}
    elif name == "monai.DynUNet":
        defaults["strides"] = (1, 2, 2, 2, 2)
    fixed_arguments = {
        "spatial_dims": 2,
        "in_channels": in_channels,
        "out_channels": out_channels,
        "pretrained": False,
        "img_size": input_size,
    }
    overrides = {key: value for key, value in fixed_arguments.items() if key in parameters}
    network = network_class(**(defaults | arguments | overrides))
    if "img_size" in parameters:
        network.only_size = input_size  # type: ignore[assignment]
    return network


def _is_required(parameter: inspect.Parameter | None) -> bool:
    """Return whether `parameter` exists and has no default."""
    return parameter is not None and parameter.default is parameter.empty


def _build_smp_unet(
    in_channels: int,
    out_channels: int,
    pretrained: bool | str,
    /,
    encoder: str,
    features: tuple[int, ...] = _DEFAULT_FEATURES,
) -> nn.Module:
    """Build the U-Net of segmentation_models_pytorch with a timm encoder."""
    if isinstance(pretrained, str):
        raise TypeError(f"smp.Unet cannot read its encoder from a file, got pretrained={pretrained!r}")
    return import_module("segmentation_models_pytorch").Unet(
        f"tu-{encoder}",
        encoder_weights=pretrained or None,
        decoder_channels=features[::-1],
        in_channels=in_channels,
        classes=out_channels,
    )
