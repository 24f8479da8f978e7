"""Split naming and image lookup for formats that have one annotation file per split."""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from detectors.config.data import Format
from detectors.data.annotations import AnnotationBuilder, Layout
from detectors.data.directory_scan import Directory, FileTracker, get_basename, get_path_prefix
from detectors.data.split_names import detect_split_role, is_split_name

_SAMPLED_IMAGES = 20
_GENERIC_WORDS = re.compile(
    r"(?<![a-z])(instances?|image_info|annotations?|coco|labels|result)(?![a-z])", re.I
)
_SUBSET_MARKERS = re.compile(r"-dev|valminusmini|mini")  # e.g. test-dev2017 uses test2017's images
_IMAGE_DIRECTORIES = ("images", "data", "JPEGImages")
_LABEL_DIRECTORIES = ("annotations", "labels", "data")


def find_annotation_files(
    directory: Directory, list_files: Callable[[Directory], list[Path]], *subdirectory_names: str
) -> list[Path]:
    """Return the files that `list_files` finds in the first location that has any.

    The locations are `subdirectory_names`, then `directory`, then their split directories.
    """
    candidates = [*filter(None, map(directory.find_child, subdirectory_names)), directory]
    split_directory_files = (
        file
        for parent in candidates
        for split in parent.split_directories
        for file in list_files(split)
    )
    return next(filter(None, map(list_files, candidates)), None) or sorted(split_directory_files)


def build_layout(
    format: Format,
    read: Callable[..., AnnotationBuilder],
    root: Path,
    files: list[Path],
    images: Path | None,
) -> Layout:
    """Return a layout with one split for each of `files`, which `read` parses."""
    file_counts, readers, aliases = Counter(file.parent for file in files), {}, {}
    names = [
        (file_counts[file.parent] > 1 and _strip_generic_words(file)) or infer_split_name(file)
        for file in files
    ]
    stem_names = [_strip_generic_words(file) for file in files]
    for name, stem_name, file in zip(names, stem_names, files, strict=True):
        path = get_path_prefix(file.parent, root) + file.stem
        unique_name = name if names.count(name) == 1 else path
        readers[unique_name] = partial(read, root, file, images)
        aliases[stem_name if stem_names.count(stem_name) == 1 else path] = unique_name
    return Layout(format, root, readers, aliases)


def _strip_generic_words(file: Path) -> str:
    return _GENERIC_WORDS.sub("", file.stem).strip("_-. ")


def infer_split_name(file: Path) -> str:
    """Return the split name of `file`, from its directory if only that names a split."""
    name, directory_name = _strip_generic_words(file), file.parent.name
    if is_split_name(directory_name) and not detect_split_role(name):
        return directory_name
    return name or (directory_name if detect_split_role(directory_name) else "all")


def locate_images(
    names: list[str],
    split: str,
    file: Path,
    root: Path,
    images: Path | None,
    file_tracker: FileTracker,
) -> list[str]:
    """Return a path for each image in `names`, which the annotation `file` lists.

    The image directory is the candidate that contains the most of a sample of `names`.
    """
    names = [name.replace("\\", "/") for name in names]
    sample = names[:: len(names) // _SAMPLED_IMAGES + 1]
    # A name may include directories of the machine on which it was exported.
    name_transforms: list[Callable[[str], str]] = [
        str,
        get_basename,
        "{}.jpg".format,
        "{}.png".format,
    ]

    def count_existing(choice: tuple[Path, Callable[[str], str]]) -> int:
        return sum(file_tracker.exists(choice[0] / choice[1](name)) for name in sample)

    base_directories = [
        file.parent,
        *(
            ancestor.parent
            for ancestor in file.parents[:2]
            if ancestor.name.lower() in _LABEL_DIRECTORIES
        ),
    ]
    image_roots = (
        [images]
        if images
        else [
            base / subdirectory
            for base in base_directories
            for subdirectory in ("", *_IMAGE_DIRECTORIES)
        ]
    )
    split_directory_names = dict.fromkeys([split, _SUBSET_MARKERS.sub("", split)])
    standard_directories = [
        *(
            parent / name / inner
            for parent in image_roots
            for name in split_directory_names
            for inner in ("", "images")
        ),
        *image_roots,
    ]
    existing_directories = [
        directory for directory in standard_directories if file_tracker.exists(directory)
    ]
    choices = [
        (directory, transform)
        for transform in name_transforms
        for directory in existing_directories
    ]
    directory, transform = best = max(choices, key=count_existing, default=(image_roots[-1], str))
    if count_existing(best) < len(sample):
        other_directories = _find_image_directories(
            detect_split_role(split), [images] if images else base_directories, file_tracker
        )
        directory, transform = max(
            [
                best,
                *(
                    (parent, transform)
                    for transform in name_transforms
                    for parent in other_directories
                ),
            ],
            key=count_existing,
        )
    if transform is get_basename and len(set(map(get_basename, names))) < len(set(names)):
        transform = str
    prefix = get_path_prefix(directory, root)
    return [name if name.startswith("/") else prefix + name for name in map(transform, names)]


def _find_image_directories(
    role: str | None, base_directories: list[Path], file_tracker: FileTracker
) -> list[Path]:
    """Return candidate image directories up to two levels below `base_directories`.

    Directories of splits other than `role` are excluded, since splits reuse file names.
    """
    candidates, level = [], [Directory(base) for base in base_directories]
    for _ in range(2):
        file_tracker.track_paths(*(directory.path for directory in level))
        level = [
            child
            for parent in level
            for child in parent.subdirectories[:50]
            if detect_split_role(child.name) in (role, None)
        ]
        candidates += [directory.path for directory in level]

    # A directory whose path does not name the split is accepted only if it has a standard name.
    def is_safe(path: Path) -> bool:
        names = [segment.lower() for segment in path.parts[-2:]]
        return bool(role and role in map(detect_split_role, names)) or names[-1] in map(
            str.lower, _IMAGE_DIRECTORIES
        )

    return list(filter(is_safe, candidates))
