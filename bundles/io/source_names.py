"""Case names of image sources, which determine the names of the output files."""

from collections import Counter
from pathlib import Path

from bundles.io.archive import ArchiveSource
from bundles.io.image import ImageSource, get_stem, get_suffix, is_video


def get_relative_name(root: Path, source: ImageSource) -> Path:
    """Return the path of `source` relative to `root`, without its suffix.

    A DICOM series that is stored directly in `root` gets the name of that directory.
    """
    if isinstance(source, ArchiveSource):
        return source.files[0].parent.relative_to(root) / source.name
    name = source.path.name if source.members else get_stem(source.path)
    if root not in source.path.parents:
        return Path(name)
    return source.path.parent.relative_to(root) / name


def assign_unique_names(root: Path, sources: list[ImageSource]) -> dict[Path, ImageSource]:
    """Name `x.png` and `x.jpg` `x_png` and `x_jpg`. Names are case-insensitive, as on macOS and Windows.

    An image from an archive or a video does not change the name of an ordinary file or series: beside the directory
    `study`, the series in `study.zip` is named `study_zip`.
    """
    stems = [get_relative_name(root, source) for source in sources]
    name_counts = Counter(str(stem).casefold() for stem in stems)
    ordinary_counts = Counter(
        str(stem).casefold() for stem, source in zip(stems, sources, strict=True) if not _is_packaged(source)
    )
    sources_by_name: dict[Path, ImageSource] = {}
    for stem, source in zip(stems, sources, strict=True):
        name = stem
        competing_counts = name_counts if _is_packaged(source) else ordinary_counts
        if competing_counts[str(stem).casefold()] > 1:
            suffix = source.files[0].suffix.lower() if _is_packaged(source) else get_suffix(source.path)
            name = stem.with_name(stem.name + (suffix.replace(".", "_") or "_dicom"))
            while name_counts[str(name).casefold()]:
                name = name.with_name(f"{name.name}_")
            name_counts[str(name).casefold()] = 1
        sources_by_name[name] = source
    return sources_by_name


def _is_packaged(source: ImageSource) -> bool:
    """Return whether `source` is an image in an archive or a frame of a video."""
    return isinstance(source, ArchiveSource) or is_video(source.files[0])
