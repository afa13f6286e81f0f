"""The schema of `model.json`. Field names are stored, so renaming one requires a migration."""

from typing import Any

from pydantic import Field, model_validator

from bundles.config.migration.metadata import MODEL_FORMAT_VERSION, upgrade_metadata
from bundles.models.recipe import Recipe, Settings

# Images of the right modality from other hospitals seldom exceed this OOD score.
MAX_OOD_WARNING_SCORE = 1.8


class FeatureReference(Settings):
    """A distribution of encoder features. The fields have the same meaning as those of `Calibration`."""

    feature_pca: str
    median_ood_distance: float


class VolumePrior(Settings):
    """The volume of one class in the training labels, in ml."""

    median_ml: float = Field(gt=0)
    lower_ml: float = Field(gt=0)
    """A low quantile. A smaller prediction is probably incomplete or a false positive."""


class Calibration(Settings):
    """The parameters with which `bundles.quality` estimates confidence and detects out-of-distribution images."""

    feature_pca: str
    """PCA of the training images' encoder features (see `bundles.quality.ood`). Empty if the network exposes none."""
    median_ood_distance: float
    """The median distance of held-out cases from `feature_pca`."""
    ood_warning_score: float = MAX_OOD_WARNING_SCORE
    """The multiple of `median_ood_distance` above which an image is flagged as unfamiliar."""
    median_confidence: float = 0
    """The median confidence of held-out cases."""
    dice_coefficients: tuple[float, float, float, float] = (0, 0, 0, 0)
    """Logistic regression for the Dice of a predicted class: intercept, soft Dice, size and OOD score."""
    absence_coefficients: tuple[float, float, float] = (0, 0, 0)
    """Logistic regression for the absence of any other class: intercept, maximum probability and OOD score."""
    allow_empty_mask: bool = False
    """Whether a held-out case had both an empty mask and an empty label."""
    fundus_only: bool = False
    """Whether nearly all training images were detected as fundus photographs."""
    case_count: int
    """The number of held-out cases that the calibration was fitted on."""
    added_references: tuple[FeatureReference, ...] = ()
    """The feature distribution of each fine-tuning's data, the oldest first."""
    volume_priors: tuple[VolumePrior | None, ...] = ()
    """One for each foreground class, or None for a class with too few labels. Empty for 2D models."""

    @property
    def references(self) -> tuple[FeatureReference, ...]:
        """All feature distributions, starting with `feature_pca`. Empty if the network exposes no features."""
        first = FeatureReference(feature_pca=self.feature_pca, median_ood_distance=self.median_ood_distance)
        return (first, *self.added_references) if self.feature_pca else ()


class ModelMetadata(Settings):
    """The configuration and the provenance of a model's weights."""

    format_version: int = MODEL_FORMAT_VERSION
    classes: tuple[str, ...] = Field(min_length=2, max_length=255)
    """The names of the classes by index, starting with the background."""
    label_values: tuple[int, ...] | None = None
    """The value of each class in mask files, where the training labels did not use the class indices."""
    preset: str
    recipe: Recipe
    seed: int
    components: dict[str, Any] = Field(default_factory=dict)
    """The custom components of the training config, by key. These descriptions are compared, and never executed."""
    training: dict[str, Any] = Field(default_factory=dict)
    """The duration of training, and the hardware."""
    validation: dict[str, Any] | None = None
    """The scores on the validation cases."""
    calibration: Calibration | None = None
    sha256: str = ""
    """The checksum of `model.pt`."""
    trained_on: tuple[str, ...] = ()
    """Digests of the training images, and of the names of those that come from a public data set."""

    @model_validator(mode="before")
    @classmethod
    def _upgrade_format(cls, values: Any) -> Any:
        """Convert the content of an earlier format version before validation."""
        return upgrade_metadata(values)

    def has_same_preprocessing(self, other: ModelMetadata) -> bool:
        """Return whether the two models take the same input. Their sliding windows may differ."""
        settings, other_settings = (
            metadata.recipe.preprocessing.model_dump(exclude={"tile_size"}) for metadata in (self, other)
        )
        has_same_transforms = self.components.get("preprocessing") == other.components.get("preprocessing")
        return settings == other_settings and has_same_transforms
