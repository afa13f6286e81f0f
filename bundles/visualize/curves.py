"""Plot the loss and the validation Dice of a training run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from bundles.utils.files import open_atomic


def draw_curves(path: Path, history: Sequence[Mapping[str, float]]) -> None:
    """Write a PNG with the training loss on the left and the validation Dice on the right.

    Args:
        path: file to write.
        history: rows with "epoch" and any of "loss", "val_dice" and "val_dice/NAME".
    """
    from matplotlib.figure import Figure  # deferred, because the import is slow

    figure = Figure((10, 3.8), layout="constrained")
    loss_axes, dice_axes = figure.subplots(1, 2)
    for key in dict.fromkeys(key for row in history for key in row):
        epochs = [row["epoch"] for row in history if key in row]
        values = [row[key] for row in history if key in row]
        if key == "loss":
            loss_axes.plot(epochs, values, ".-", color="black")
        elif key == "val_dice":
            dice_axes.plot(epochs, values, ".-", color="black", linewidth=2, label="mean")
        elif key.startswith("val_dice/"):
            label = key.removeprefix("val_dice/").replace("$", r"\$")  # "$" would start Matplotlib's math mode
            dice_axes.plot(epochs, values, linewidth=1, label=label)
    loss_axes.set(xlabel="epoch", title="Training loss")
    dice_axes.set(xlabel="epoch", title="Validation Dice")
    if dice_axes.lines:
        dice_axes.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    with open_atomic(path) as file:
        figure.savefig(file, format="png")
