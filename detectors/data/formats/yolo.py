"""YOLO: one text file per image, in the layouts of Ultralytics, Darknet and their exporters.

This reader returns boxes as fractions, since the image size is not in the label files.
"""

import os
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path, PureWindowsPath
from textwrap import shorten

from detectors.base.errors import InputError
from detectors.config.yaml_reader import read_yaml
from detectors.data import directory_scan
from detectors.data.annotations import AnnotationBuilder, Layout, normalize_class_name
from detectors.data.diagnostics import INFORMATIONAL_KIND, Problem, make_unreadable_problem
from detectors.data.file_types import group_by_file_type
from detectors.data.formats import yolo_rows
from detectors.data.split_names import detect_split_role, is_split_name, select_split_names

_CLASS_LIST_NAMES = ("obj.names", "classes.txt", "_darknet.labels", ".names")
_NOT_LABELS = re.compile(r"classes|labels|(readme|license).*|(train|val|valid|test|trainval)", re.I)
_ROLES = ("train", "val", "test", None)
_MAX_SEARCHED_SOURCES = 20  # image sources per split that are searched for class lists

ClassNames = dict[int, str] | None


def find_in_directory(directory: directory_scan.Directory, images: Path | None) -> Layout | None:
    """Return the YOLO layout of `directory`, or None if it has neither a config file nor labels."""
    config_files = [
        path
        for path in directory.list_files(".yaml", ".yml")
        if path.stem == "data"
        or re.search(rb"(^|[\r\n])(names|nc)\s*:", directory_scan.read_file_head(path))
    ]
    if config_files or (config_files := directory.list_files("obj.data")):
        default_files = [path for path in config_files if path.stem == "data"]
        if len(default_files or config_files) > 1:
            choices = ", ".join(path.name for path in config_files)
            raise InputError(f"holds {choices}; give the path of one", "data.path", directory.path)
        return find_in_file((default_files or config_files)[0], images)
    if not (image_sources := _find_default_image_sources(directory)):
        return None
    return _build_layout(directory, image_sources, None, images, None)


def find_in_file(path: Path, images: Path | None) -> Layout:
    """Return the layout that `path`, an Ultralytics data.yaml or a Darknet obj.data, describes."""
    if path.suffix == ".data":
        pairs = (line.partition("=") for _, line in directory_scan.FileTracker().read_lines(path))
        settings = {key.strip(): value.strip() for key, _, value in pairs}
    elif not isinstance(settings := read_yaml(path), dict):
        raise InputError("should be a mapping with `names`, `train` and `val`", source=path)
    directory = directory_scan.Directory(path.parent)
    image_sources, problems = _resolve_declared_splits(settings, path)
    if not (image_sources := image_sources or _find_default_image_sources(directory)):
        raise InputError("none of the directories or lists that it names exists", source=path)
    raw_value: object = settings.get("names")
    metadata_files = [path]
    if isinstance(raw_value, str):
        metadata_files += filter(None, [_resolve_declared_path(raw_value, [path.parent])])
        raw_value = _read_class_list(metadata_files[1]) if metadata_files[1:] else None
    task = "pose" if "kpt_shape" in settings else settings.get("task")
    layout = _build_layout(
        directory,
        image_sources,
        names := _parse_class_names(raw_value, metadata_files[-1]),
        images,
        task,
    )
    if names and str(count := settings.get("nc", len(names))) != str(len(names)):
        problems.append(Problem("classes", str(path), f"has nc: {count}, but {len(names)} names"))
    return replace(
        layout,
        metadata_files=(*metadata_files, *layout.metadata_files),
        problems=(*problems, *layout.problems),
    )


def _resolve_declared_splits(
    settings: dict, path: Path
) -> tuple[dict[str, list[Path]], list[Problem]]:
    """Return the image directories or list files of each split in `settings`, and problems."""
    root, declared_root = path.parent, str(settings.get("path") or "")
    matching_ancestors = [
        ancestor
        for ancestor in root.parents[:2]
        if ancestor.name == PureWindowsPath(declared_root).name
    ]
    base_directories = [
        (root / declared_root).resolve(),
        root,
        *filter(None, [_resolve_declared_path(declared_root, [root])]),
        *matching_ancestors,
    ]
    keys = select_split_names(
        key for key, value in settings.items() if isinstance(value, str | list)
    )
    image_sources, problems = {}, []
    for key in sorted(keys, key=lambda key: (_ROLES.index(detect_split_role(key)), key)):
        raw_value = settings[key]
        entries = [
            str(entry)
            for entry in (raw_value if isinstance(raw_value, list) else [raw_value])
            if entry
        ]
        resolved = [_resolve_declared_path(entry, base_directories) for entry in entries]
        if any(resolved) and not all(resolved):
            raise InputError(f"{entries[resolved.index(None)]} does not exist", key, path)
        if any(resolved):
            image_sources[key] = [
                _resolve_image_directory(image_source) for image_source in resolved if image_source
            ]
        elif entries:  # exporters list a `test` whether or not they write one
            message = f"split '{key}' not used: {entries[0]} does not exist"
            problems.append(
                Problem(
                    INFORMATIONAL_KIND if detect_split_role(key) == "test" else "split",
                    str(path),
                    message,
                )
            )
    if image_sources and settings.get("train") and "train" not in image_sources:
        raise InputError(f"{settings['train']} does not exist", "train", path)
    if external_paths := [
        source
        for split_sources in image_sources.values()
        for source in split_sources
        if not source.is_relative_to(root)
    ]:
        problems.append(
            Problem(
                INFORMATIONAL_KIND,
                str(path),
                f"refers to paths outside its directory, such as {external_paths[0]}",
            )
        )
    return image_sources, problems if image_sources else []


def _resolve_image_directory(image_source: Path) -> Path:
    """Return the `images` subdirectory if `image_source` also has `labels`, or else itself."""
    images = (
        directory_scan.resolve_case_insensitive(image_source / "images")
        if image_source.is_dir()
        else image_source
    )
    return (
        images
        if images.is_dir() and _get_label_directory(images).parent == image_source
        else image_source
    )


def _build_layout(
    directory: directory_scan.Directory,
    image_sources: dict[str, list[Path]],
    names: ClassNames,
    images: Path | None,
    task: str | None,
) -> Layout:
    """Return the layout for `image_sources`. `names` has priority over the class list files.

    Without `names`, the class lists must agree, or a class id would be ambiguous.
    """
    files = _find_class_lists(directory, image_sources)
    lists = {
        file: _parse_class_names(_read_class_list(file), file)
        for file in [*files, *directory.list_files(*_CLASS_LIST_NAMES)]
    }
    if not names and files:
        names = lists[files[0]]
        for file in files:
            if lists[file] != names:
                raise InputError(f"lists other classes than {files[0]}", source=file)
    problems = [
        Problem(
            "classes",
            str(file),
            f"lists other classes than are used, or in another order: "
            f"{_format_class_names(listed_names)}",
        )
        for file, listed_names in lists.items()
        if listed_names and listed_names != names
    ]
    readers = {
        split: partial(_read_split, directory.path, split, split_sources, names, images, task)
        for split, split_sources in image_sources.items()
    }
    return Layout("yolo", directory.path, readers, metadata_files=(*lists,), problems=(*problems,))


def _format_class_names(names: dict[int, str]) -> str:
    return shorten(", ".join(names.values()), 80)


def _find_class_lists(
    directory: directory_scan.Directory, image_sources: dict[str, list[Path]]
) -> list[Path]:
    """Return the class lists that have the first of `_CLASS_LIST_NAMES` that occurs.

    Split directories are large, so they are listed only as a last resort.
    """
    labels = [
        _get_label_directory(image_source)
        for split_sources in image_sources.values()
        for image_source in split_sources[:_MAX_SEARCHED_SOURCES]
    ]
    search_directories = dict.fromkeys(
        ancestor
        for candidate in labels
        for ancestor in (candidate.parent, candidate)
        if ancestor.is_relative_to(directory.path)
    )
    for ending in _CLASS_LIST_NAMES:
        files = [
            *directory.list_files(ending),
            *(
                candidate / ending
                for candidate in search_directories
                if (candidate / ending).is_file()
            ),
        ]
        if files := list(dict.fromkeys(files)):
            return files
    subdirectories = [*directory.split_directories, *filter(None, [directory.find_child("labels")])]
    return [
        file for candidate in subdirectories for file in candidate.list_files(*_CLASS_LIST_NAMES)
    ]


def _resolve_declared_path(declared_path: str, base_directories: list[Path]) -> Path | None:
    """Resolve `declared_path` under `base_directories`, or else its longest suffix that exists.

    Its leading directories may be those of another machine.
    """
    declared_path = declared_path.replace("\\", "/")
    segments = [segment for segment in declared_path.split("/") if segment not in ("", ".", "..")]
    # Roboflow lists `test/images` even without that split, which must not resolve to `images`.
    min_length = 2 if len(segments) > 1 and is_split_name(segments[-2]) else 1
    suffixes = ["/".join(segments[start:]) for start in range(len(segments) - min_length + 1)]
    choices = [
        Path(os.path.normpath(base / suffix))
        for suffix in [declared_path, *suffixes]
        for base in base_directories
    ]
    paths = chain(choices, map(directory_scan.resolve_case_insensitive, choices))
    return next(
        (path for path in paths if path.exists() or _get_label_directory(path).exists()), None
    )


def _get_label_directory(images: Path) -> Path:
    """Return `images` with its last `images` segment replaced by `labels`, if that exists."""
    segments = list(images.parts)
    for position in reversed(range(len(segments))):
        if segments[position].lower() in ("images", "jpegimages"):
            labels = directory_scan.resolve_case_insensitive(
                Path(*segments[:position], "labels", *segments[position + 1 :])
            )
            return labels if labels.is_dir() else images
    return images


def _find_default_image_sources(directory: directory_scan.Directory) -> dict[str, list[Path]]:
    """Return the image directory or list file of each split, when there is no config file."""
    lists = {name: [path] for name, path in directory.split_lists.items()}
    if labels := directory.find_child("labels"):
        images_child = directory.find_child("images", "JPEGImages")
        image_directory = images_child.path if images_child else directory.path / "images"
        if splits := [split for split in labels.split_directories if split.has_files(".txt")]:
            return {
                split.name: [directory_scan.resolve_case_insensitive(image_directory / split.name)]
                for split in splits
            }
        if _has_labels(labels):
            return lists or {"all": [image_directory]}
    image_sources, splits = {}, directory.split_directories
    for child in directory.subdirectories:
        exported = re.fullmatch(r"obj_(.+)_data", child.name)
        if exported or child in splits:
            if (labels := child.find_child("labels")) and labels.has_files(".txt"):
                image_sources[child.name] = [
                    directory_scan.resolve_case_insensitive(child.path / "images")
                ]
            elif _has_labels(child):
                image_sources[exported[1] if exported else child.name] = [child.path]
    if (
        not image_sources
        and _has_labels(directory)
        and directory.has_files(*directory_scan.IMAGE_SUFFIXES, "classes.txt")
    ):
        return lists if "train" in map(detect_split_role, lists) else {"all": [directory.path]}
    return image_sources


def _is_label(name: str) -> bool:
    return not _NOT_LABELS.fullmatch(directory_scan.strip_suffix(directory_scan.get_basename(name)))


def _has_labels(directory: directory_scan.Directory) -> bool:
    texts = list(filter(_is_label, directory.iter_names(".txt")))
    if len(texts) <= sum(1 for _ in directory.iter_names(".xml")):
        return False
    formats = {kind.format for kind in group_by_file_type(directory.path, texts) if kind.has_boxes}
    return not formats or "yolo" in formats


def _read_class_list(path: Path) -> list[str]:
    return [line for _, line in directory_scan.FileTracker().read_lines(path)]


def _parse_class_names(raw_value: object, path: Path) -> ClassNames:
    if isinstance(raw_value, list):
        raw_value = dict(enumerate(raw_value))
    if not raw_value:
        return None
    if not isinstance(raw_value, dict) or not all(str(key).isdecimal() for key in raw_value):
        raise InputError("should be a list of names, or map numbers to names", "names", path)
    names = dict(
        sorted((int(key), normalize_class_name(name, key)) for key, name in raw_value.items())
    )
    if len(set(names.values())) < len(names):
        duplicate = max(names.values(), key=list(names.values()).count)
        raise InputError(f"two classes are named '{duplicate}'", "names", path)
    return names


def _read_split(
    root: Path,
    split: str,
    image_sources: list[Path],
    names: ClassNames,
    images: Path | None,
    task: str | None,
    file_tracker: directory_scan.FileTracker,
) -> AnnotationBuilder:
    builder = AnnotationBuilder("line", in_pixels=False)
    labels = {class_id: label for label, class_id in enumerate(names or ())}
    missing_label_problems, rows = [], []
    pairs = [
        pair
        for directory, listed_names in _expand_image_sources(image_sources, root, file_tracker)
        for pair in _iter_image_label_pairs(
            root, directory, listed_names, images, builder, file_tracker
        )
    ]
    for file, source in sorted(set(pairs)):
        path = source if source.startswith("/") else f"{root}/{source}"
        builder.add_image(
            file, directory_scan.strip_suffix(directory_scan.get_basename(file)), source
        )
        if not file_tracker.exists(path):
            missing_label_problems.append(
                Problem("no_label_file", path, "is missing: the image counts as empty")
            )
            continue
        try:
            lines = file_tracker.read_lines(path)
        except InputError as error:
            builder.problems.append(make_unreadable_problem(error))
            continue
        for line_number, line in lines:
            try:
                class_id, values = yolo_rows.parse_row(line)
                if names and class_id not in names:
                    raise ValueError(f"unknown class {class_id}; the class list has {len(names)}")
            except ValueError as error:
                builder.add_error(path, f"line {line_number}: {error}")
            else:
                label = labels.setdefault(class_id, len(labels))
                rows.append((len(builder.files) - 1, path, line_number, label, array("d", values)))
    _add_objects(builder, rows, task)
    box_rows = [row for row in rows if len(row[-1]) in (4, 5) or task == "pose"]
    if message := yolo_rows.detect_wrong_box_format([row[-1][:4] for row in box_rows]):
        builder.add_error(Path(box_rows[0][1]).parent, message)
    builder.categories = {names[n] if names else str(n): (n, "") for n in labels}
    if len(set(builder.image_ids)) < len(builder.files):
        builder.image_ids = [directory_scan.strip_suffix(file) for file in builder.files]
    if len(missing_label_problems) < len(builder.files) or not builder.files:
        builder.problems += missing_label_problems
    elif detect_split_role(split) == "test":
        builder.labelled = False
    else:
        builder.add_error(image_sources[0], "no image in this directory has a label file")
    return builder


def _add_objects(builder: AnnotationBuilder, rows: list[tuple], task: str | None) -> None:
    long_rows = [row for row in rows if len(row[-1]) > 5]
    if task not in ("pose", "segment", "obb") and long_rows:
        task = yolo_rows.infer_task([row[-1] for row in long_rows])
        if task is None:
            hint = "give `kpt_shape` or `task: segment` in a data.yaml"
            builder.add_error(
                long_rows[0][1], f"rows may be polygons, or boxes with keypoints; {hint}"
            )
    for image, path, line_number, label, values in rows:
        try:
            builder.add_object(line_number, label, yolo_rows.extract_box(values, task), image=image)
        except ValueError as error:
            builder.add_error(path, f"line {line_number}: {error}")
        if len(values) == 5:
            builder.problems.append(
                Problem("extra_column", path, f"line {line_number} has a sixth column")
            )


def _expand_image_sources(
    image_sources: list[Path], root: Path, file_tracker: directory_scan.FileTracker
) -> list[tuple[Path, list[str] | None]]:
    """Return (directory, listed image names) pairs. None selects all images in the directory."""
    names_by_directory: dict[Path, list[str]] = defaultdict(list)
    for image_source in filter(Path.is_file, image_sources):
        names_by_declared_directory = defaultdict(list)
        lines = (
            [str(image_source)]
            if _is_image(image_source.name)
            else file_tracker.read_list_entries(image_source, _is_image)
        )
        for line in lines:
            directory, _, name = line.rpartition("/")
            names_by_declared_directory[directory].append(name)
        for directory, names in names_by_declared_directory.items():
            base_directories = [image_source.parent, root]
            names_by_directory[
                _resolve_declared_path(directory or "images", base_directories)
                or _resolve_declared_path("images", base_directories)
                or root
            ] += names
        file_tracker.track_paths(
            root, *names_by_directory
        )  # a new directory may change how a path resolves
    return [
        *((image_source, None) for image_source in image_sources if not image_source.is_file()),
        *names_by_directory.items(),
    ]


def _is_image(name: str) -> bool:
    return name.lower().endswith(directory_scan.IMAGE_SUFFIXES)


def _iter_image_label_pairs(
    root: Path,
    directory: Path,
    listed_names: list[str] | None,
    images: Path | None,
    builder: AnnotationBuilder,
    file_tracker: directory_scan.FileTracker,
) -> Iterator[tuple[str, str]]:
    """Yield (image, label file) for the images of `directory`, relative to `root`."""
    label_directory, image_directory = _get_label_directory(directory), images or directory
    if images and (images / directory.name).is_dir():
        image_directory = images / directory.name
    if label_directory == directory:  # a sibling label directory may be created later
        file_tracker.track_paths(*directory.parents[:2])
    image_lookup = directory_scan.ImageLookup(
        file_tracker.find_files(image_directory, directory_scan.IMAGE_SUFFIXES)
    )
    sources = {
        directory_scan.strip_suffix(name): name
        for name in file_tracker.find_files(label_directory, (".txt",))
    }
    image_prefix, label_prefix = (
        directory_scan.get_path_prefix(image_directory, root),
        directory_scan.get_path_prefix(label_directory, root),
    )
    if listed_names is not None:
        for name in listed_names:
            stem = directory_scan.strip_suffix(name) if _is_image(name) else name
            matches = image_lookup.find_images(stem)
            image = matches[0] if len(matches) == 1 else name
            yield image_prefix + image, label_prefix + sources.get(stem, f"{stem}.txt")
        return
    matched_images = set()
    for stem, source in sources.items():
        if (matches := image_lookup.find_images(stem)) or _is_label(source):
            if len(matches) > 1:
                builder.add_error(
                    label_directory / source, f"could describe any of {', '.join(matches)}"
                )
            matched_images.update(matches)
            yield image_prefix + (matches[0] if matches else f"{stem}.jpg"), label_prefix + source
    if (
        image_directory == images
    ):  # a separately specified image directory may also serve other splits
        return
    for name in set(image_lookup.names) - matched_images:
        yield image_prefix + name, f"{label_prefix}{directory_scan.strip_suffix(name)}.txt"
