"""Write the tables and the review page of `segment` for masks from any tool."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from monai.data import Dataset

from bundles.config.runner import create_workflow
from bundles.data.case import Case, strip_root_paths
from bundles.data.case_loader import CaseDataLoader
from bundles.data.external_masks import ExternalMasks
from bundles.data.orientation import orient_source
from bundles.data.pairing import find_label_sources
from bundles.io.discovery import find_inputs, walk_files
from bundles.io.image import ImageSource, MedicalImage, get_stem
from bundles.io.labels import IGNORE_INDEX, ClassMapping, read_label
from bundles.io.mask_writer import ProvenanceTag, read_unmodified_mask, select_mask_class_mapping
from bundles.io.orientation import parse_orientation
from bundles.models.metadata import ModelMetadata
from bundles.reports.case_results import CaseOutcome, OutputOptions, Prediction
from bundles.reports.output_directory import OutputDirectory
from bundles.transforms.io import get_source_image
from bundles.utils.errors import InputError, unwrap_config_errors
from bundles.utils.files import exists, is_dir, read_json
from bundles.utils.reference import Item

log = logging.getLogger(__name__)

_EXTERNAL_MODEL_ID = "external"  # in the column `model`, and as the configuration hash of each copied mask


def measure_masks(
    bundle_root: Path, images: Path, masks: Path, output_dir: Path, orientation: str | None = None
) -> None:
    """Measure existing masks with the classes of a bundle. No network runs, and the masks are only read.

    `output_dir` receives a copy of each mask in the format of `segment`, its preview, the tables and the review page.

    Args:
        bundle_root: the bundle's directory.
        images: an image, or a directory of images or DICOM series.
        masks: a directory with a mask that is named after each image, or with a subdirectory of that name that has a
            file for each structure. For a single image, also the mask's file or the directory of its structures.
        output_dir: where the results are written. It must not be `masks` or lie below it.
        orientation: the axis codes of volumes whose header has none.

    Raises:
        UserError: if an argument is invalid or, after the other cases are written, if a case has no valid mask.
    """
    orientation = parse_orientation(orientation)
    if not exists(masks):
        raise InputError(masks, "does not exist. Expected a directory of masks, or the mask of a single image.")
    if output_dir.resolve().is_relative_to(masks.resolve()):
        raise InputError(output_dir, f"is inside {masks}, which is only read. Choose another `--output_dir`.")
    workflow = create_workflow(bundle_root, "inference")
    with unwrap_config_errors():
        workflow.initialize()
        metadata: ModelMetadata = workflow.parser.get_parsed_content("model").metadata
        # The preprocessing also finds the region of an ultrasound screenshot that is measured and shown.
        preprocessing = workflow.parser.get_parsed_content("preprocessing")
    settings = metadata.recipe.preprocessing
    cases = {
        name.as_posix(): Case(name.as_posix(), orient_source(source, orientation), labels=(), group="")
        for name, source in find_inputs(images, settings.is_2d, settings.file_channels).items()
    }
    label_keys = read_json(bundle_root / "configs" / "train.json").get("label_codes", {})
    mask_reader = _MaskReader(masks, list(cases.values()), ClassMapping(metadata.classes, label_keys), settings.is_2d)
    outputs = OutputDirectory(
        output_dir,
        bundle_root.resolve().name,
        metadata.model_copy(update={"sha256": _EXTERNAL_MODEL_ID}),
        _EXTERNAL_MODEL_ID,
        OutputOptions(previews=True, probabilities=False, formats=()),
    )
    outcomes: list[CaseOutcome] = []
    output_paths = {name: outputs.resolve_paths(name, settings.is_2d) for name in cases}
    earlier_tags = {name: _read_copy_tag(paths.mask, len(metadata.classes)) for name, paths in output_paths.items()}

    def measure_case(item: Item) -> None:
        image = get_source_image(item)
        paths = output_paths[item["name"]]
        outputs.check_same_image(image, paths, earlier_tags[paths.case])
        mask = mask_reader.read_mask(cases[paths.case], image)
        outcomes.append(outputs.write_case(paths, image, Prediction(mask)))

    outputs.initialize_manifest()
    items = [{"image": case.image, "name": name} for name, case in cases.items()]
    loader = CaseDataLoader(Dataset(items, preprocessing), select=measure_case)
    list(loader)  # `measure_case` runs in the loader's threads, and passes no item on
    roots = [Path(os.path.abspath(path)) for path in (images, masks, output_dir)]
    errors = {item["name"]: strip_root_paths(message, roots) for item, message in loader.failure_log.failures}
    _, review_path = outputs.write_summaries(outcomes, errors)
    log.info("Measured %d of %d cases. Review them in %s", len(outcomes), len(cases), review_path)
    loader.failure_log.raise_failures()


class _MaskReader:
    """Read the mask of each case from `path`, in any of the layouts that `measure_masks` accepts."""

    def __init__(self, path: Path, cases: Sequence[Case], class_mapping: ClassMapping, is_2d: bool) -> None:
        self.path = path
        self.class_mapping = class_mapping
        self._sources: dict[str, list[ImageSource]] = {}
        if not is_dir(path):
            if len(cases) > 1:
                raise InputError(path, f"is one mask, but there are {len(cases)} images. Pass a directory of masks.")
            self._sources[cases[0].name] = [ImageSource(path)]
            return
        for case in cases:
            if sources := self._find_structure_files(path / case.name, is_2d):
                self._sources[case.name] = sources
        if len(cases) == 1 and not self._sources and (sources := self._find_structure_files(path, is_2d)):
            self._sources[cases[0].name] = sources
        # With an empty list of cases, `ExternalMasks` does not require that one of them has a mask.
        self._named_masks = ExternalMasks(path, [] if self._sources else cases, is_2d)

    def read_mask(self, case: Case, image: MedicalImage) -> np.ndarray:
        """Return class indices on the grid of `image`, or raise `InputError` if `case` has no valid mask."""
        if sources := self._sources.get(case.name):
            mask = read_label(sources, image, select_mask_class_mapping(sources[0].path, self.class_mapping))
            return np.where(mask == IGNORE_INDEX, np.uint8(0), mask)
        named_mask = self._named_masks.read_mask(case, image, self.class_mapping)
        if named_mask is None:
            raise InputError(image.path, f"has no mask in {self.path}. Expected a file that is named after the image.")
        return named_mask

    def _find_structure_files(self, directory: Path, is_2d: bool) -> list[ImageSource]:
        """Return the files in `directory` that are named after a class, as TotalSegmentator writes them."""
        files = [file for file in walk_files(directory) if file.parent == directory]
        return [source for source in find_label_sources(files, is_2d) if self._is_named_after_class(source.path)]

    def _is_named_after_class(self, path: Path) -> bool:
        return bool(self.class_mapping.find_class(get_stem(path)))


def _read_copy_tag(path: Path, class_count: int) -> ProvenanceTag | None:
    """Return the tag of an earlier copy at `path`, or None without a file. Raise `InputError` for any other file."""
    if not exists(path):
        return None
    tag, _ = read_unmodified_mask(path, class_count) or (None, None)
    if tag is None or tag.config_hash != _EXTERNAL_MODEL_ID:
        raise InputError(
            path,
            "was edited or was not written by `medseg measure`, so it is not replaced. Choose another `--output_dir`.",
        )
    return tag
