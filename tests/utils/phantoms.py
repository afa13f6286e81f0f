"""Generated images whose intensity gives their class, and writers of the usual file formats and dataset layouts."""

import gzip
import io
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
from PIL import Image
from pydicom.uid import CTImageStorage, EnhancedCTImageStorage, ExplicitVRLittleEndian, generate_uid

AFFINE = np.array([[2.0, 0, 0, -30], [0, 2, 0, -20], [0, 0, 5, 100], [0, 0, 0, 1]])
BTCV_LABEL_VALUES = np.array([0, 8, 4, 3, 2, 6, 11, 1, 7], np.uint8)
DEFAULT_CASE_NUMBERS = {"synapse": (1, 5, 6, 7), "acdc": (1, 2, 4, 19)}
# The paths of an image and its label in each 2D dataset, as templates for the case number.
RASTER_PATH_TEMPLATES = {
    "busi": ("Dataset_BUSI_with_GT/benign/benign ({}).png", "Dataset_BUSI_with_GT/benign/benign ({})_mask.png"),
    "isic": (
        "ISIC2018_Task1-2_Training_Input/ISIC_{:07}.jpg",
        "ISIC2018_Task1_Training_GroundTruth/ISIC_{:07}_segmentation.png",
    ),
    "stare": ("stare-images/im{:04}.ppm.gz", "labels-ah/im{:04}.ah.ppm.gz"),
}


def create_block_label(classes, shape=(44, 36, 6), seed=0):
    """Return a label map with one block for each foreground class. It is not symmetric under any flip or rotation."""
    generator = np.random.default_rng(seed)
    label = np.zeros(shape, np.uint8)
    for class_index in range(1, classes):
        grid_row, grid_column = divmod(class_index - 1, 3)
        x = 3 + 13 * grid_column + generator.integers(3)
        y = 3 + 10 * grid_row + generator.integers(3)
        first_slice = class_index % 2 if shape[2] > 1 else 0
        label[x : x + 9, y : y + 6, first_slice:] = class_index
    return label


def create_ct_phantom(seed=0, shape=(44, 36, 6)):
    """Return a volume in Hounsfield units and its label map with 8 foreground classes."""
    label = create_block_label(9, shape, seed)
    return np.where(label, label.astype(np.int16) * 50 - 125, -1000).astype(np.int16), label


def create_mri_phantom(seed=0):
    """Return a volume and its label map with 3 foreground classes."""
    label = create_block_label(4, seed=seed)
    image = label.astype(np.int16) * 60
    image[-1, -1, :5] = [int(digit) for digit in f"{seed:05}"]  # makes each digest unique without changing the mask
    return image, label


def create_2d_phantom(seed=0, shape=(64, 64)):
    """Return a noisy RGB image with a bright rectangle, and the rectangle's binary label."""
    generator = np.random.default_rng(seed)
    label = np.zeros(shape, np.uint8)
    top, left = (int(length * generator.uniform(0.05, 0.5)) for length in shape)
    label[top : top + shape[0] // 3, left : left + shape[1] // 4] = 1
    gray = np.where(label, 220, 60) + generator.integers(-20, 20, shape)
    return np.repeat(gray.astype(np.uint8)[..., None], 3, 2), label


def create_fundus_phantom(diameter, shape):
    """Return an RGB image with a circular field of view of `diameter` pixels, and the label of its one vessel."""
    y, x = np.indices(shape) - np.array(shape)[:, None, None] / 2
    field_of_view = np.hypot(x, y) < diameter / 2
    vessel = field_of_view & (np.abs(x - diameter / 5) < diameter / 25)
    gray = np.where(vessel, 200, field_of_view * 70).astype(np.uint8)
    return np.repeat(gray[..., None], 3, 2), vessel.view(np.uint8)


def create_heart_label(radius):
    """Return a label map of both ventricles and the myocardium, which taper toward the last slice."""
    x, y, z = np.ogrid[-32:32, -32:32, :10]
    taper = np.sqrt(np.clip(1 - (z / 8.5) ** 2, 0, 1))
    label = np.zeros((64, 64, 10), np.uint8)
    label[np.hypot(x + 20, y) < 0.7 * radius * taper] = 1
    label[np.hypot(x, y) < np.hypot(radius, 8) * taper] = 2
    label[np.hypot(x, y) < radius * taper] = 3
    return label


def save_image(path, array, affine=AFFINE, **options):
    """Save `array` in the format of the suffix of `path`, and return the path. `options` go to Pillow."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".nii" in path.name:
        nib.save(nib.Nifti1Image(array, affine), path)
    elif path.suffix == ".gz":
        buffer = io.BytesIO()
        Image.fromarray(array).save(buffer, "PPM")
        path.write_bytes(gzip.compress(buffer.getvalue()))
    else:
        image = array if isinstance(array, Image.Image) else Image.fromarray(array)
        image.save(path, **options)
    return path


def load_array(path):
    """Return the values of a NIfTI or raster file."""
    return np.asanyarray(nib.load(path).dataobj) if ".nii" in str(path) else np.array(Image.open(path))


def compute_dice(first, second):
    """Return the Dice of two label maps, pooled over the foreground classes."""
    return 2 * np.sum((first > 0) & (first == second)) / (np.sum(first > 0) + np.sum(second > 0))


def create_synthetic_dataset(layout, directory, case_numbers=None):
    """Write phantoms into `directory` in the layout of the public dataset `layout`, and return the directory."""
    directory = Path(directory)
    for number in case_numbers or DEFAULT_CASE_NUMBERS.get(layout, range(1, 6)):
        if layout == "synapse":
            image, label = create_ct_phantom(number)
            btcv_label = BTCV_LABEL_VALUES[label]
            btcv_label[0, 0, 0] = 13  # an adrenal gland, which is not among the classes
            save_image(directory / f"RawData/Training/img/img{number:04}.nii.gz", image)
            save_image(directory / f"RawData/Training/label/label{number:04}.nii.gz", btcv_label)
        elif layout == "acdc":
            for frame in (1, 12):
                image, label = create_mri_phantom(100 * number + frame)
                stem = f"training/patient{number:03}/patient{number:03}_frame{frame:02}"
                save_image(directory / f"{stem}.nii.gz", image)
                save_image(directory / f"{stem}_gt.nii.gz", label)
        else:
            image, label = create_2d_phantom(number)
            image_template, label_template = RASTER_PATH_TEMPLATES[layout]
            save_image(directory / image_template.format(number), image)
            save_image(directory / label_template.format(number), label * 255)
    return directory


def write_dicom_file(path, pixels, **tags):
    """Write one DICOM file, by default of the CT storage class, and return its path."""
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.SOPClassUID = CTImageStorage
    dataset.SOPInstanceUID = generate_uid()
    dataset.PatientName = "SECRET^NAME"
    dataset.PatientID = "SECRET-ID"
    is_color = pixels.dtype == np.uint8 and pixels.ndim == 3
    dataset.set_pixel_data(pixels, "RGB" if is_color else "MONOCHROME2", 8 * pixels.itemsize)
    dataset.update(tags)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return Path(path)


def write_dicom_series(directory, image, affine=AFFINE, number=1, slice_positions=None, tilt=0.0, **tags):
    """Write one file without a suffix for each slice, with shuffled names and instance numbers. Return the paths.

    Args:
        directory: where the files are written.
        image: a volume in Hounsfield units, of shape (X, Y, Z).
        affine: the matrix from voxel indices to RAS coordinates.
        number: the series number, which also seeds the shuffle.
        slice_positions: the position of each slice, in units of the affine's slice spacing.
        tilt: the shift along Y from one slice to the next, in voxels.
        tags: DICOM attributes that replace the defaults. `uid` is the series' UID.
    """
    lps_affine = np.diag([-1, -1, 1, 1]) @ affine
    spacing = np.linalg.norm(lps_affine[:3, :3], axis=0)
    series_tags = {
        "Modality": "CT",
        "SeriesInstanceUID": tags.pop("uid", generate_uid()),
        "SeriesNumber": number,
        "ImageOrientationPatient": (lps_affine[:3, :2] / spacing[:2]).T.ravel().round(7).tolist(),
        "PixelSpacing": [round(spacing[1], 5), round(spacing[0], 5)],
        "RescaleIntercept": -1024,
        "RescaleSlope": 1,
    }
    paths = []
    for index, instance_number in enumerate(np.random.default_rng(number).permutation(image.shape[2])):
        slice_position = index if slice_positions is None else slice_positions[index]
        origin = lps_affine @ [0, tilt * index, slice_position, 1]
        slice_tags = {"ImagePositionPatient": origin[:3].round(5).tolist(), "InstanceNumber": int(instance_number)}
        pixels = (image[..., index].T + 1024).astype(np.uint16)
        path = Path(directory) / f"IM{number}.{instance_number}"
        paths.append(write_dicom_file(path, pixels, **(series_tags | slice_tags | tags)))
    return paths


def write_enhanced_dicom(
    path, image, affine=AFFINE, slice_positions=None, intercepts=None, sop_class=EnhancedCTImageStorage
):
    """Write a volume as one multi-frame file, and return its path. `intercepts` has a value for each frame."""
    lps_affine = np.diag([-1, -1, 1, 1]) @ affine
    spacing = np.linalg.norm(lps_affine[:3, :3], axis=0).round(5).tolist()
    orientation = (lps_affine[:3, :2] / spacing[:2]).T.ravel().round(7).tolist()
    shared_groups = {
        "PixelMeasures": {"PixelSpacing": spacing[1::-1], "SliceThickness": 1},
        "PlaneOrientation": {"ImageOrientationPatient": orientation},
    }
    if not intercepts:
        shared_groups |= _create_rescale_group(-1024)
    frames = []
    for index, slice_position in enumerate(slice_positions or range(image.shape[2])):
        origin = lps_affine @ [0, 0, slice_position, 1]
        frame_groups = {"PlanePosition": {"ImagePositionPatient": origin[:3].round(5).tolist()}}
        if intercepts:
            frame_groups |= _create_rescale_group(intercepts[index])
        frames.append(_create_functional_groups(frame_groups))
    return write_dicom_file(
        path,
        (image - np.array(intercepts or -1024)).T.astype(np.uint16, order="C"),
        SOPClassUID=sop_class,
        Modality="CT",
        SharedFunctionalGroupsSequence=[_create_functional_groups(shared_groups)],
        PerFrameFunctionalGroupsSequence=frames,
    )


def _create_rescale_group(intercept):
    return {"PixelValueTransformation": {"RescaleIntercept": intercept, "RescaleSlope": 1, "RescaleType": "HU"}}


def _create_functional_groups(tags_by_group):
    groups = pydicom.Dataset()
    for name, tags in tags_by_group.items():
        item = pydicom.Dataset()
        item.update(tags)
        setattr(groups, f"{name}Sequence", [item])
    return groups
