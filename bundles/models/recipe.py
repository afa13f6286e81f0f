"""The settings of a preset, which a model's metadata stores. They are data, and are validated when they are read."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from bundles.config.migration.names import PREPROCESSING_KEYS, rename_keys, upgrade_recipe
from bundles.io.naming import SEQUENCE_NAMES
from bundles.utils.errors import UserError

# Stands for the name of a network, loss or optimizer that a config defines.
CUSTOM = "custom"

type _DecayRate = Annotated[float, Field(ge=0, lt=1)]


class Settings(BaseModel):
    """Immutable, validated values without unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def parse_values(cls, values: Any, origin: object) -> Self:
        """Return the settings for `values`, or raise a `UserError` that names `origin` and each invalid key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            messages = (f"{'#'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors())
            raise UserError(f"{origin}: {'; '.join(messages)}.") from error


class Preprocessing(Settings):
    """How an image becomes the network's input. One of `size`, `spacing` and `fundus_diameter` sets the scale."""

    modality: Literal["ct", "mri", "picture"]
    """"picture" is any 2D image."""
    window: tuple[float, float] | None = None
    """For CT, the Hounsfield units that map to 0 and 1."""
    size: PositiveInt | None = None
    """Resize whole slices to a square with this edge length, in pixels."""
    spacing: PositiveFloat | None = None
    """Resample slices to this pixel spacing, in mm."""
    fundus_diameter: PositiveInt | None = None
    """Scale a fundus photograph so that its field of view has this diameter, in pixels."""
    tile_size: PositiveInt = 256
    """With `spacing` or `fundus_diameter`, the largest edge length of a sliding window, in pixels."""
    interpolation: Literal["antialiased", "cubic"] = "antialiased"
    illumination_correction: bool = False
    """Divide a 2D image by a blurred copy, which removes the camera's color cast and uneven illumination."""
    context_mm: PositiveFloat | None = None
    """Add the slices at this distance below and above each slice as channels."""
    image_channels: PositiveInt = 1
    """The number of co-registered volumes in a case, such as the sequences of an MRI."""
    sequences: tuple[str, ...] | None = None
    """The MRI sequence of each of the `image_channels`, by which files such as `a_t1.nii.gz` are assigned to them."""
    mean: tuple[float, ...] = (0.0,)
    """Subtracted from intensities in [0, 1]. One value, or one for each channel."""
    std: tuple[PositiveFloat, ...] = (1.0,)
    """The divisor that follows. One value, or one for each channel."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if sum(scale is not None for scale in (self.size, self.spacing, self.fundus_diameter)) != 1:
            raise ValueError("give exactly one of size, spacing and fundus_diameter")
        if (self.modality == "ct") != (self.window is not None):
            raise ValueError("window is required for CT, and not allowed for other modalities")
        if self.is_2d and (self.spacing or self.context_mm or self.image_channels > 1):
            raise ValueError("spacing, context_mm and image_channels are for volumes")
        if not self.is_2d and (self.fundus_diameter or self.illumination_correction):
            raise ValueError("fundus_diameter and illumination_correction are for 2D images")
        if self.sequences and len(set(self.sequences) & set(SEQUENCE_NAMES)) != self.image_channels:
            raise ValueError(f"sequences must name one of {', '.join(SEQUENCE_NAMES)} for each of the image_channels")
        return self

    @property
    def is_2d(self) -> bool:
        """Whether the inputs are 2D images rather than volumes."""
        return self.modality == "picture"

    @property
    def channels(self) -> int:
        """The number of the network's input channels."""
        return self.image_channels * (3 if self.is_2d or self.context_mm else 1)

    @property
    def file_channels(self) -> int | tuple[str, ...]:
        """What identifies the channel files of a case: `sequences` if they are known, and else `image_channels`."""
        return self.sequences or self.image_channels

    @property
    def channel_means(self) -> list[float]:
        """`mean` for each input channel of the network, on the scale of uint8 intensities."""
        return self._expand_to_channels(self.mean)

    @property
    def channel_stds(self) -> list[float]:
        """`std` for each input channel of the network, on the scale of uint8 intensities."""
        return self._expand_to_channels(self.std)

    @property
    def min_decode_size(self) -> int | None:
        """The shortest edge length, in pixels, to which a JPEG may be reduced while it is decoded."""
        size = self.size or self.fundus_diameter
        return 2 * size if size else None

    def _expand_to_channels(self, values: tuple[float, ...]) -> list[float]:
        return [255 * value for value in values] * (self.channels // len(values))


class Augmentation(Settings):
    """The random transforms of training samples. A value of 0 disables a transform."""

    flip_and_rotate90: bool = False
    """Flip, and rotate by multiples of 90 degrees."""
    horizontal_flip: bool = False
    """Flip left and right only, for images with a fixed vertical direction."""
    rotate_degrees: float = 0
    """The largest rotation in either direction."""
    large_rotation_prob: float = 0
    """The probability of a further rotation by up to 60 degrees, as for a patient in an oblique position."""
    transunet_policy: bool = False
    """TransUNet's policy: half of the samples are flipped, a quarter are rotated, and the rest are unchanged."""
    zoom_range: tuple[PositiveFloat, PositiveFloat] = (1, 1)
    anisotropic_scale: float = 0
    """The largest logarithm of a further scale factor, which is drawn for each axis."""
    translate_fraction: float = 0
    """The largest translation, as a fraction of the edge length."""
    elastic_magnitude: float = 0
    """The typical displacement of an elastic deformation, as a fraction of the edge length."""
    contrast_washout_prob: float = 0
    """The probability that enhanced tissue is darkened, as in CT without contrast agent."""
    organ_intensity_shift_prob: float = 0
    """The probability that the structure at which a sample was drawn is brightened or darkened."""
    cutmix_prob: float = 0
    """The probability that a sample receives a box from another sample, with its labels."""
    brightness: float = 0
    contrast: float = 0
    gamma: float = 0
    color_jitter: float = 0
    """The strength of a random gain for each channel and of a change in saturation."""
    blur_prob: float = 0
    """The probability of blurring or sharpening."""
    noise_std: float = 0
    """The largest standard deviation of Gaussian noise, for intensities in [0, 1]."""
    edge_cutout_prob: float = 0
    """The probability that a band at one edge is erased, as in a truncated field of view."""


class Recipe(Settings):
    """Everything that determines the result of training, apart from the data and the seed."""

    network: dict[str, Any]
    """The network's `name` and its arguments, without the numbers of channels."""
    sigmoid_output: bool
    """Whether the network has one output channel for one class, rather than one for each class and the background."""
    preprocessing: Preprocessing
    augmentation: Augmentation = Augmentation()
    patch_size: PositiveInt | None = None
    """The edge length of a training sample in pixels, where slices are not resized whole."""
    samples_per_slice: PositiveInt = 1
    foreground_sample_prob: float = Field(0, ge=0, le=1)
    """The probability that a sample is drawn at a labelled structure. All classes are equally likely."""
    roi_sample_prob: float = Field(0, ge=0, le=1)
    """The probability that any other sample is drawn where some slice of its volume is labelled."""
    skip_empty_labels: bool = False
    """Leave out the cases without a labelled structure."""
    loss: Literal["mutation", "mutation_whole", "bce_dice", "bce_dice_pooled", "custom"]
    """`MutationLoss` on all subsets or on the whole set; `BCEDiceLoss` with Dice for each image or for the batch."""
    pos_weight: PositiveFloat = 1
    """The weight of foreground pixels in `BCEDiceLoss`. A value above 1 increases the recall of thin structures."""
    optimizer: Literal["adamw", "sgd", "custom"] = "adamw"
    betas: tuple[_DecayRate, _DecayRate] = (0.9, 0.999)
    """AdamW's decay rates. A lower second one lets a short run forget its large initial gradients."""
    learning_rate: PositiveFloat
    encoder_lr_scale: PositiveFloat = 1
    """The encoder's learning rate as a fraction of `learning_rate`. A small one preserves pretrained features."""
    final_learning_rate: float | None = None
    """The end of the cosine schedule, if it is below `learning_rate`. None keeps the learning rate constant."""
    warmup_fraction: float = Field(0, ge=0, lt=1)
    weight_decay: float = 1e-4
    batch_size: PositiveInt
    epochs: PositiveInt | None
    minutes: PositiveFloat | None = None
    val_interval: PositiveInt = 1
    """The number of epochs between validations."""
    weight_averaging_fraction: float = Field(0, ge=0, lt=1)
    """The final fraction of training over which the weights are averaged. The average is kept whatever its score."""
    keep_best: bool = True
    """Without weight averaging, keep the weights with the best validation score rather than the last."""
    min_component_ratio: float = Field(0, ge=0, le=1)
    """Remove the connected components of a class that are smaller than this fraction of its largest."""
    coarse_to_fine: bool = False
    """Locate the structures in whole slices, then segment around them in windows of `patch_size`. This suits a small
    organ in a large image, because a network with global pooling is most accurate at its training size."""
    max_slice_step_mm: PositiveFloat | None = None
    """At inference, skip thin slices so that the predicted ones are at most this far apart, and interpolate the logits
    between them. This suits large structures. It does not apply with `coarse_to_fine`."""
    max_stable_step_mm: PositiveFloat | None = None
    """Where `max_slice_step_mm` skips slices, the larger step that is allowed between two nearly equal masks. Every
    structure must be longer than this."""
    save_fp16: bool = False
    """Store the kernels in float16."""

    @model_validator(mode="before")
    @classmethod
    def _upgrade_keys(cls, values: Any) -> Any:
        return upgrade_recipe(values) if isinstance(values, Mapping) else values

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.epochs is None and self.minutes is None:
            raise ValueError("give epochs or minutes")
        if self.pos_weight != 1 and self.loss.startswith("mutation"):
            raise ValueError("pos_weight is for the bce_dice losses")
        return self

    @property
    def selects_by_validation(self) -> bool:
        """Whether the validation score determines which weights a run keeps."""
        return self.keep_best and not self.weight_averaging_fraction

    @property
    def sample_size(self) -> int:
        """The edge length of a training sample, in pixels."""
        return self.patch_size or self.preprocessing.size or self.preprocessing.tile_size


def override_settings(settings: Preprocessing, **overrides: Any) -> Preprocessing:
    """Return a model's preprocessing `settings` with the `overrides` that are not None.

    Raises:
        UserError: if the result is invalid, or needs other input channels than the network has.
    """
    changes = {key: value for key, value in rename_keys(overrides, PREPROCESSING_KEYS).items() if value is not None}
    result = Preprocessing.parse_values(settings.model_dump() | changes, "The model's settings with the overrides")
    fixed_keys = ("modality", "channels", "image_channels", "illumination_correction")
    if changed_key := next((key for key in fixed_keys if getattr(result, key) != getattr(settings, key)), None):
        raise UserError(
            f"The overrides of `settings` change {changed_key} to {getattr(result, changed_key)!r}, but the model was "
            f"trained with {getattr(settings, changed_key)!r}. Train a model with these settings instead."
        )
    return result
