"""Segmenting a directory: each input gets a separate mask, and a failure loses nothing."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from bundles import BatchedSliceInferer, Segmenter, UserError
from bundles.config.runner import run_bundle
from bundles.io.discovery import find_inputs
from tests.utils.exported_files import STUDY_UIDS
from tests.utils.output_directories import run_segment
from tests.utils.phantoms import (
    AFFINE,
    create_2d_phantom,
    create_ct_phantom,
    create_synthetic_dataset,
    load_array,
    save_image,
    write_dicom_series,
)
from tests.utils.tiny_bundles import build_bundle_command, run_cli, run_python


def list_masks(directory="out"):
    return sorted(path.relative_to(directory).as_posix() for path in Path(directory).rglob("*_seg.*"))


def test_inputs_with_similar_names_get_separate_masks(tiny_bundles):
    stems = {"a/x.png": "a/x", "b/x.png": "b/x", "x.png": "x_png_", "x.bmp": "x_bmp", "x_png.png": "x_png"}
    stems |= {"scan (1).v2 #é,胸.png": "scan (1).v2 #é,胸"}
    for seed, name in enumerate(stems):
        save_image(f"in/{name}", create_2d_phantom(seed)[0])
    for name in ("__MACOSX/x.png", "._x.png", "Thumbs.db", "LICENSE.txt"):
        Path("in", name).parent.mkdir(exist_ok=True)
        Path("in", name).write_text("not an image")

    run_segment(tiny_bundles["busi"])

    assert len(list_masks()) == len(stems)
    for seed, stem in enumerate(stems.values()):
        assert np.array_equal(load_array(f"out/{stem}_seg.png"), create_2d_phantom(seed)[1] * 255)


@pytest.mark.parametrize(
    ("layout", "image_count"), [("synapse", 4), ("acdc", 8), ("busi", 5), ("isic", 5), ("stare", 5)]
)
def test_inputs_exclude_labels_as_well_as_earlier_outputs(layout, image_count, tiny_bundles):
    create_synthetic_dataset(layout, "out")

    run_segment(tiny_bundles[layout], "out")

    assert len(list_masks()) == image_count
    assert len(find_inputs(Path("out"), is_2d=layout not in ("synapse", "acdc"))) == image_count


def test_invalid_file_does_not_stop_other_cases(tiny_bundles):
    for name in "ac":
        save_image(f"in #1/{name}.png", create_2d_phantom()[0])
    Path("in #1/b.png").write_text("damaged")
    options = ("--dataset_dir", Path("in #1").absolute(), "--output_dir", "2024")

    result = run_python(*build_bundle_command(tiny_bundles["busi"], "", *options, configs=["inference"]), check=False)

    assert result.returncode == 1
    assert "1 of 3 cases failed" in result.stderr
    assert "b.png" in result.stderr
    assert "Traceback" not in result.stderr
    assert list_masks("2024") == ["a_seg.png", "c_seg.png"]


def test_dicom_format_is_written_for_dicom_inputs_of_mixed_cohort(tiny_bundles, capsys):
    image, _ = create_ct_phantom()
    write_dicom_series("in/series", image, **STUDY_UIDS)
    save_image("in/volume.nii.gz", image)

    run_segment(tiny_bundles["synapse"], "in", "--formats", "dicom_seg")

    assert list_masks() == ["series_seg.dcm", "series_seg.nii.gz", "volume_seg.nii.gz"]
    assert f"not DICOM:\n  {Path('in/volume.nii.gz').absolute()}" in "".join(capsys.readouterr())


def test_full_disk_preserves_earlier_mask(tiny_bundles, monkeypatch, capsys):
    run_segment(tiny_bundles["busi"], save_image("x.png", create_2d_phantom(0)[0]))

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    run_segment(tiny_bundles["busi"], "x.png", "--tta", expected_status=1)

    assert "No space left" in capsys.readouterr().err
    assert np.array_equal(load_array("out/x_seg.png"), create_2d_phantom(0)[1] * 255)
    assert not list(Path("out").glob("*.partial"))


def test_out_of_memory_error_retries_with_smaller_batches(tiny_bundles, monkeypatch):
    predict_with_flips = BatchedSliceInferer._predict_with_flips

    def predict_with_memory_limit(self, network, collector, images):
        if len(images) > 2:
            raise torch.cuda.OutOfMemoryError
        return predict_with_flips(self, network, collector, images)

    monkeypatch.setattr(BatchedSliceInferer, "_predict_with_flips", predict_with_memory_limit)
    image, label = create_ct_phantom()

    assert np.array_equal(Segmenter(tiny_bundles["synapse"])(image, AFFINE), label)


def test_weights_with_wrong_checksum_are_rejected(tiny_bundles, capsys):
    shutil.copytree(tiny_bundles["busi"], "bundle")
    shutil.copy(tiny_bundles["acdc"] / "models/model.pt", "bundle/models")

    assert run_cli("segment", "bundle", save_image("x.png", create_2d_phantom()[0])) == 1
    assert "model.pt: does not match the checksum" in capsys.readouterr().err


def test_weights_changed_in_place_affect_next_mask(tiny_bundles):
    segmenter = Segmenter(tiny_bundles["busi"], tta=True)
    image, label = create_2d_phantom()
    assert np.array_equal(segmenter(image), label)

    segmenter.network.decoder.head.conv.bias.data += 10

    assert segmenter(image).all()


def test_custom_data_list_rejects_duplicate_name(tiny_bundles):
    paths = [save_image(f"{name}.png", create_2d_phantom(seed)[0]) for seed, name in enumerate(["x", "y", "other/x"])]
    overrides = {"dataset#data": [{"image": str(path)} for path in paths]}

    with pytest.raises(UserError, match="has the same name as"):
        run_bundle(tiny_bundles["busi"], "inference", output_dir="out", **overrides)

    assert list_masks() == ["x_seg.png", "y_seg.png"]
    assert np.array_equal(load_array("out/x_seg.png"), create_2d_phantom(0)[1] * 255)


@pytest.mark.parametrize("run_id", ["training", "evaluation", "inference"])
def test_run_without_dataset_dir_is_rejected(run_id, tiny_bundles):
    with pytest.raises(UserError, match="--dataset_dir"):
        run_bundle(tiny_bundles["busi"], run_id)

    assert not list(Path().iterdir())
