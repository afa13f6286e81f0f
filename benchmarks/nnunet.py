"""nnU-Net 2D as a baseline, with the plans that it derives itself.

nnU-Net reads its directories from environment variables on import, so each import follows `_create_plans`.
"""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bundles.utils.device import get_default_device
from bundles.utils.files import read_json, write_json

type Cases = Mapping[str, tuple[Path, Path]]  # the paths of the image and the label, by case name

_DATASET_ID = 1
_DATASET_NAME = f"Dataset{_DATASET_ID:03}_Cases"


def create_predictor(cases: Cases, classes: Sequence[str], work_dir: Path) -> Callable[[Path, Path], object]:
    """Return a function that segments a CT file into a directory, with random weights and without mirroring.

    Args:
        cases: the CT cases from which nnU-Net derives its plans.
        classes: the class names, starting with the background.
        work_dir: holds nnU-Net's directories.
    """
    plans, dataset_json = _create_plans(cases, classes, "CT", work_dir)
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    plans_manager = PlansManager(plans)
    configuration = plans_manager.get_configuration("2d")
    network = get_network_from_plans(
        configuration.network_arch_class_name,
        configuration.network_arch_init_kwargs,
        configuration.network_arch_init_kwargs_req_import,
        1,
        len(classes),
        deep_supervision=False,
    )
    predictor = nnUNetPredictor(use_mirroring=False, device=get_default_device(), allow_tqdm=False)
    predictor.manual_initialization(
        network, plans_manager, configuration, [network.state_dict()], dataset_json, "nnUNetTrainer", (0, 1)
    )
    reader = plans_manager.image_reader_writer_class()

    def segment_file(path: Path, output_dir: Path) -> object:
        image, properties = reader.read_images([str(path)])
        return predictor.predict_single_npy_array(image, properties, None, str(output_dir / "nnunet"))

    return segment_file


def train_model(
    training: Cases, validation: Cases, classes: Sequence[str], minutes: float, batch_size: int, work_dir: Path
) -> tuple[Path, int]:
    """Train on MRI with nnU-Net's trainer, and segment the validation cases.

    Args:
        training: the training cases.
        validation: the validation cases.
        classes: the class names, starting with the background.
        minutes: the time budget, over which the learning rate schedule is scaled.
        batch_size: replaces the planned batch size.
        work_dir: holds nnU-Net's directories.

    Returns:
        The directory of the validation masks, and the number of steps.
    """
    plans, dataset_json = _create_plans({**training, **validation}, classes, "MRI", work_dir)
    from nnunetv2.experiment_planning.plan_and_preprocess_api import preprocess
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    splits_path = work_dir / "preprocessed" / _DATASET_NAME / "splits_final.json"
    if not splits_path.exists():
        preprocess([_DATASET_ID], configurations=["2d"], num_processes=[1])
        write_json(splits_path, [{"train": list(training), "val": list(validation)}])
    plans["configurations"]["2d"]["batch_size"] = batch_size
    trainer = nnUNetTrainer(plans | {"continue_training": False}, "2d", 0, dataset_json, get_default_device())
    trainer.on_train_start()
    start_time = time.monotonic()
    step_count = 0
    while (progress := (time.monotonic() - start_time) / 60 / minutes) < 1:
        trainer.current_epoch = int(progress * trainer.num_epochs)
        trainer.on_train_epoch_start()
        trainer.train_step(next(trainer.dataloader_train))
        step_count += 1
    trainer.inference_allowed_mirroring_axes = None  # the other tools are also scored without mirroring
    trainer.perform_actual_validation()
    return Path(trainer.output_folder, "validation"), step_count


def _create_plans(
    cases: Cases, classes: Sequence[str], modality: str, work_dir: Path
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Set nnU-Net's directories, plan the experiment unless that is done, and return the plans and `dataset.json`."""
    for name in ("raw", "preprocessed", "results"):
        os.environ[f"nnUNet_{name}"] = str(work_dir / name)
    from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprints, plan_experiments

    raw_dir = work_dir / "raw" / _DATASET_NAME
    plans_path = work_dir / "preprocessed" / _DATASET_NAME / "nnUNetPlans.json"
    dataset_json = {
        "channel_names": {"0": modality},
        "labels": {name: index for index, name in enumerate(classes)},
        "numTraining": len(cases),
        "file_ending": ".nii.gz",
    }
    if not plans_path.exists():
        for name, (image_path, label_path) in cases.items():
            _create_symlink(raw_dir / f"imagesTr/{name}_0000.nii.gz", image_path)
            _create_symlink(raw_dir / f"labelsTr/{name}.nii.gz", label_path)
        write_json(raw_dir / "dataset.json", dataset_json)
        extract_fingerprints([_DATASET_ID], num_processes=1, verbose=False)
        plan_experiments([_DATASET_ID])
    return read_json(plans_path), dataset_json


def _create_symlink(path: Path, target: Path) -> None:
    """Create or replace the symbolic link `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)
