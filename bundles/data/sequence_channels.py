"""Joining the files of a case that are named after MRI sequences, as in BraTS, into one multichannel image."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from bundles.data.dataset_files import DatasetFile
from bundles.data.label_matching import create_label_check, create_multichannel_file
from bundles.io.naming import SEQUENCE_NAMES, parse_sequence_suffix
from bundles.utils.errors import InputError


def join_sequences(images: Sequence[DatasetFile], labels: Sequence[DatasetFile]) -> list[DatasetFile]:
    """Join volumes such as `a_t1` and `a_t2` into the image `a`, unless they have separate labels.

    Args:
        images: the volumes of a dataset.
        labels: its label files.

    Returns:
        One entry for each image. Channels are in the order of `SEQUENCE_NAMES`.

    Raises:
        InputError: if a case has a sequence twice, or labeled cases differ in their sequences.
    """
    has_label = create_label_check(labels)
    image_names = {file.name for file in images}
    joined_images = []
    sequences_by_name = defaultdict(list)
    for file in images:
        parsed_name = parse_sequence_suffix(file.name)
        if parsed_name and parsed_name[0] not in image_names and not has_label(file):
            sequences_by_name[parsed_name[0]].append((parsed_name[1], file))
        else:
            joined_images.append(file)

    sequences_by_image = {}
    for name, sequences in sequences_by_name.items():
        sequences.sort(key=lambda sequence: sequence[0])
        files = [file for _, file in sequences]
        if not has_label(replace(files[0], name=name)):
            joined_images += files
            continue
        image = create_multichannel_file(name, files)
        if len(files) == 1 and len(image.parent_key) > 1:  # its directory pairs it, and stored splits use its name
            image = files[0]
        joined_images.append(image)
        sequences_by_image[image] = tuple(SEQUENCE_NAMES[index] for index, _ in sequences)
    if any(len(sequences) > 1 for sequences in sequences_by_image.values()):
        _check_sequences(sequences_by_image)
    return joined_images


def _check_sequences(sequences_by_image: dict[DatasetFile, tuple[str, ...]]) -> None:
    """Raise `InputError` unless all images have the same distinct sequences, which gives a channel one meaning."""
    for image, sequences in sequences_by_image.items():
        if len(set(sequences)) < len(sequences):
            file_names = ", ".join(path.name for path in image.source.files)
            raise InputError(image.source.path, f"has several files for one sequence: {file_names}. Keep one of each.")
    counts = Counter(sequences_by_image.values())
    expected = max(counts, key=lambda sequences: (counts[sequences], len(sequences)))
    for image, sequences in sequences_by_image.items():
        if sequences != expected:
            raise InputError(
                image.source.path,
                f"has the sequences {', '.join(sequences)}, but other cases have {', '.join(expected)}. "
                "Give every case the same sequences, or remove this case.",
            )
