"""The arguments and options that several commands share. Each is a decorator."""

from collections.abc import Callable
from typing import Any

import click

from bundles.cli.parsing import BooleanType, DictionaryType, FiniteFloatType, PathListType

type Decorator = Callable[[Any], Any]


def combine_decorators(*decorators: Decorator) -> Decorator:
    """Return one decorator that declares the parameters of `decorators`, in their order."""

    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def declare_output_dir(help_text: str, **attributes: Any) -> Decorator:
    """Return the `--output_dir` option. `attributes` are those of `click.Option`, such as `default`."""
    return click.option("-o", "--output_dir", metavar="PATH", help=help_text, **attributes)


def declare_boolean(flag: str, help_text: str, default: bool = False) -> Decorator:
    """Return an option that accepts `--flag`, `--flag True` and `--flag False`."""
    return click.option(flag, type=BooleanType(), default=default, help=help_text)


def declare_dataset_dir(required: bool = True) -> Decorator:
    """Return the DATASET_DIR argument."""
    return click.argument(
        "dataset_dir",
        type=PathListType(),
        required=required,
        help="The dataset as downloaded, a directory with images/ and labels/, or a JSON datalist. "
        "For several sites: \"['a','b']\".",
    )


def declare_install(help_text: str) -> Decorator:
    """Return the `--install` option, whose value is True, False, "auto" or None."""
    return click.option("--install", type=BooleanType("auto"), help=help_text)


def _validate_device(context: click.Context, parameter: click.Parameter, device: str | None) -> Any:
    """Return the validated value of `--device`."""
    if not device:
        return None
    from bundles.utils.device import check_device

    return check_device(device)


bundle = click.argument("bundle", help="The name or directory of a bundle.")
writable_bundle = click.argument(
    "bundle",
    help="The name or directory of a bundle. A bundle of the installed package is first copied to the working "
    "directory.",
)
bundles = click.argument("bundles", nargs=-1, help="Names or directories. Default: the five shipped bundles.")

model_dir = click.option(
    "--model_dir", metavar="PATH", help="The directory of a training run, to use instead of the bundle's model."
)
ensemble_model_dir = click.option(
    "--model_dir",
    type=PathListType(),
    help="The directory of a training run, to use instead of the bundle's model. "
    "The directory of a cross-validation, or \"['a','b']\", is an ensemble.",
)
tta = declare_boolean("--tta", "Test-time augmentation: average over the flips that the model was trained with.")

device = click.option(
    "--device", callback=_validate_device, help="A torch device, such as cpu or cuda. Default: the GPU if there is one."
)
precision = click.option("--precision", default="auto", help="auto or fp32.")
overlay = click.option(
    "--overlay", metavar="PATH", help="A config file to apply after the bundle's, such as one with a custom loss."
)
orientation = click.option(
    "--orientation",
    metavar="CODES",
    help="Axis codes, such as LPS, of volumes whose header has no orientation. Default for CT: LAS.",
)
runtime = combine_decorators(device, precision, overlay, orientation)

preset = click.option("--preset", help="The recipe: compact (the default), paper, or for FIF-UNet paper_tiny.")
pretrained = click.option(
    "--pretrained", metavar="False|PATH", help="False for a random encoder, or a file with its ImageNet weights."
)
training_length = combine_decorators(
    click.option("--epochs", type=int, help="The number of epochs of each run, instead of the preset's."),
    click.option(
        "--minutes", type=FiniteFloatType(), help="The time budget of each run, which the learning rate follows."
    ),
)
hyperparameters = combine_decorators(
    training_length,
    click.option("--batch_size", type=int, help="The batch size, instead of the preset's."),
    click.option("--learning_rate", type=FiniteFloatType(), help="The peak learning rate, instead of the preset's."),
    click.option("--seed", type=int, help="The seed of the weights and samples, not of the split. Default: 0."),
)
recipe = combine_decorators(
    preset,
    hyperparameters,
    click.option("--network_args", type=DictionaryType(), help="Overrides of the arguments of the preset's network."),
    pretrained,
    click.option(
        "--finetune", metavar="True|PATH", help="True to start from the bundle's model, or another model's directory."
    ),
)
fold_selection = combine_decorators(
    click.option("--folds", type=int, help="Divide all cases except the test cases into this many folds."),
    click.option("--fold", type=int, help="The index of the validation fold, from 0."),
)
