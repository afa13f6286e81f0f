"""The time to group the files of a DICOM study into volumes.

python -m benchmarks.dicom_grouping [FILE_COUNT ...]
"""

import io
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pydicom
from pydicom.uid import CTImageStorage, MRImageStorage, generate_uid

from bundles.io.discovery import find_inputs

_DEFAULT_FILE_COUNTS = (5_000, 50_000)
_CINE_SLICE_COUNT = 10
_CINE_FRAME_COUNT = 25
_FILES_PER_VOLUME = _CINE_SLICE_COUNT * _CINE_FRAME_COUNT


def write_study(directory: Path, file_count: int) -> int:
    """Write about `file_count` files, and return the number of volumes.

    The volumes alternate between a CT series and a cine MRI with one series for each slice.
    """
    volume_count = max(file_count // _FILES_PER_VOLUME, 1)
    study_uid = generate_uid()
    for volume_index in range(volume_count):
        is_cine = volume_index % 2 == 1
        dataset = _create_dataset(MRImageStorage, "MR") if is_cine else _create_dataset(CTImageStorage, "CT")
        dataset.StudyInstanceUID = study_uid
        dataset.FrameOfReferenceUID = generate_uid()
        for file_index in range(_FILES_PER_VOLUME):
            slice_index, frame_index = divmod(file_index, _CINE_FRAME_COUNT if is_cine else 1)
            if file_index == 0 or (is_cine and frame_index == 0):
                dataset.SeriesInstanceUID = generate_uid()
                dataset.SeriesNumber = volume_index * _CINE_SLICE_COUNT + slice_index
                series_dir = directory / f"series{dataset.SeriesNumber}"
                series_dir.mkdir(parents=True)
            dataset.ImagePositionPatient = [0, 0, 2 * slice_index + volume_index / 8]
            dataset.TriggerTime = 30 * frame_index
            dataset.InstanceNumber = file_index
            dataset.SOPInstanceUID = generate_uid()
            buffer = io.BytesIO()
            dataset.save_as(buffer, enforce_file_format=True)
            (series_dir / f"IM{file_index}").write_bytes(buffer.getvalue())
    return volume_count


def _create_dataset(sop_class_uid: str, modality: str) -> pydicom.Dataset:
    """Return a dataset with a header of realistic length, mostly private tags, and few pixels, which are not read."""
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = sop_class_uid
    dataset.Modality = modality
    dataset.ImageType = ["ORIGINAL", "PRIMARY", "AXIAL"]
    dataset.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
    dataset.PixelSpacing = [1.4, 1.4]
    dataset.SliceThickness = 2
    dataset.set_pixel_data(np.zeros((16, 16), np.uint16), "MONOCHROME2", 12)
    private_block = dataset.private_block(0x0019, "BENCHMARK", create=True)
    for element_offset in range(100):
        private_block.add_new(element_offset, "DS", element_offset)
    return dataset


def main() -> None:
    """Print the wall time and the CPU time of `find_inputs` for each file count."""
    for file_count in map(int, sys.argv[1:] or _DEFAULT_FILE_COUNTS):
        with tempfile.TemporaryDirectory() as work_dir:
            volume_count = write_study(Path(work_dir), file_count)
            wall_start = time.perf_counter()
            cpu_start = time.process_time()
            sources = find_inputs(Path(work_dir), is_2d=False)
            wall_seconds = time.perf_counter() - wall_start
            cpu_seconds = time.process_time() - cpu_start
        print(
            f"{file_count} files: {len(sources)} of {volume_count} volumes in {wall_seconds:.2f} s "
            f"({cpu_seconds:.2f} s of CPU time)"
        )


if __name__ == "__main__":
    main()
