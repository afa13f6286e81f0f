"""Joining the files that each hold one channel of a volume."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from bundles.io.image import ImageSource, get_stem, get_suffix
from bundles.io.naming import CHANNEL_SUFFIX, SEQUENCE_NAMES, parse_sequence_suffix
from bundles.utils.errors import InputError

# The input channels of a model: their number, or the name of each one's MRI sequence.
type Channels = int | tuple[str, ...]


def count_channels(channels: Channels) -> int:
    """Return the number of `channels`."""
    return channels if isinstance(channels, int) else len(channels)


def group_channel_files(sources: list[ImageSource], channels: Channels) -> list[ImageSource]:
    """Merge the sources whose names differ only in nnU-Net's channel suffix or, for named `channels`, in a sequence.

    A merged source whose files do not match `channels` has an `error_message`.
    """
    if count_channels(channels) == 1:
        return sources
    sources = _group_numbered_files(sources, count_channels(channels))
    return sources if isinstance(channels, int) else _group_sequence_files(sources, channels)


def find_sequence_names(stems: Iterable[str]) -> tuple[str, ...] | None:
    """Return the MRI sequence in which each of `stems` ends, or None unless each ends in a different one."""
    names = []
    for stem in stems:
        parsed_stem = parse_sequence_suffix(stem)
        if parsed_stem is None or SEQUENCE_NAMES[parsed_stem[1]] in names:
            return None
        names.append(SEQUENCE_NAMES[parsed_stem[1]])
    return tuple(names) or None


def check_sequences(source: ImageSource, sequences: tuple[str, ...] | None) -> None:
    """Raise `InputError` if the channel files of `source` are named after other sequences than a model's."""
    names = _find_source_sequences(source)
    if sequences and names and names != sequences:
        raise InputError(source.path, _describe_mismatch(names, sequences))


def _find_source_sequences(source: ImageSource) -> tuple[str, ...] | None:
    return find_sequence_names(get_stem(channel.path) for channel in source.channels)


def _describe_mismatch(names: Sequence[str], sequences: Sequence[str]) -> str:
    return f"has the sequences {', '.join(names)}, but this model takes {', '.join(sequences)}."


def _group_numbered_files(sources: list[ImageSource], channel_count: int) -> list[ImageSource]:
    """Merge the sources whose names differ only in nnU-Net's channel suffix."""
    channels_by_case: dict[Path, dict[int, ImageSource]] = defaultdict(dict)
    grouped_sources = []
    for source in sources:
        if match := CHANNEL_SUFFIX.fullmatch(get_stem(source.path)):
            case_path = source.path.with_name(match[1] + get_suffix(source.path))
            channels_by_case[case_path][int(match[2])] = source
        else:
            grouped_sources.append(source)
    for case_path, sources_by_index in channels_by_case.items():
        if len(sources_by_index) == 1:  # the file may hold all channels along its fourth axis
            grouped_sources += sources_by_index.values()
            continue
        channel_indices = sorted(sources_by_index)
        error_message = ""
        if channel_indices != list(range(channel_count)):
            actual_suffixes = _format_channel_suffixes(channel_indices)
            expected_suffixes = _format_channel_suffixes(range(channel_count))
            error_message = f"has the channels {actual_suffixes}, but this model takes {expected_suffixes}."
        channel_sources = tuple(sources_by_index[index] for index in channel_indices)
        grouped_sources.append(ImageSource(case_path, channels=channel_sources, error_message=error_message))
    return grouped_sources


def _group_sequence_files(sources: list[ImageSource], sequences: Sequence[str]) -> list[ImageSource]:
    """Merge the sources whose names differ only in the name of an MRI sequence."""
    channels_by_case: dict[Path, list[ImageSource]] = defaultdict(list)
    grouped_sources = []
    for source in sources:
        parsed_stem = parse_sequence_suffix(get_stem(source.path))
        if parsed_stem and not source.channels:
            channels_by_case[source.path.with_name(parsed_stem[0] + get_suffix(source.path))].append(source)
        else:
            grouped_sources.append(source)
    for case_path, channel_sources in channels_by_case.items():
        if len(channel_sources) == 1:  # the file may hold all channels along its fourth axis
            grouped_sources += channel_sources
        else:
            grouped_sources.append(
                _select_sequences(ImageSource(case_path, channels=tuple(channel_sources)), sequences)
            )
    return grouped_sources


def _select_sequences(source: ImageSource, sequences: Sequence[str]) -> ImageSource:
    """Return `source` with the channels `sequences` in that order, or with an `error_message`."""
    names = _find_source_sequences(source)
    if names is None:
        file_names = ", ".join(path.name for path in source.files)
        return replace(source, error_message=f"has several files for one sequence: {file_names}. Keep one of each.")
    if not set(sequences) <= set(names):
        return replace(source, error_message=_describe_mismatch(sorted(names, key=SEQUENCE_NAMES.index), sequences))
    return replace(source, channels=tuple(source.channels[names.index(name)] for name in sequences))


def _format_channel_suffixes(channel_indices: Iterable[int]) -> str:
    """Format channel indices as "_0000, _0001"."""
    return ", ".join(f"_{index:04}" for index in channel_indices)
