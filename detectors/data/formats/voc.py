"""PASCAL VOC: one XML file per image, in a devkit or in plain directories."""

import codecs
import re
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from detectors.base.errors import InputError
from detectors.data import directory_scan
from detectors.data.annotations import AnnotationBuilder, Layout
from detectors.data.diagnostics import INFORMATIONAL_KIND, Problem, make_unreadable_problem
from detectors.data.split_names import detect_split_role

MAX_XML_BYTES = 16_000_000

_YEAR = re.compile(r"VOC(20\d\d)", re.I)
_SERVER_SCORED = re.compile(r"VOC20(0[89]|1[012])", re.I)
_IMAGE_DIRECTORIES = ("JPEGImages", "images", "imgs", "img")
_UNIONS = {
    "07+12": "2007/trainval+2012/trainval",
    "07++12": "2007/trainval+2007/test+2012/trainval",
}
# The later challenges' archives have thousands of images that only their other tasks list.
_AUXILIARY_PATTERN = r"/ImageSets/(Action/|Layout/|Main/.*_)|/20(0[7-9]|1[012])_\d{6}\.(jpg|xml)$"
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_CORNER_DEFAULTS = ("",) * len(_CORNERS)
_ROTATION = "attribute[name='rotation']/value"
_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


def find_devkit(directory: directory_scan.Directory, images: Path | None) -> Layout | None:
    """Return the layout of a directory with Annotations and split lists, or of a VOCdevkit."""
    children = [directory] if directory.find_child("ImageSets") else directory.subdirectories
    years = {}
    for child in children:
        year = _YEAR.fullmatch(child.name)
        if (year or child is directory) and (
            readers := _build_split_readers(child, directory.path, images)
        ):
            years[year[1] if year else ""] = readers
    readers_with_year = {
        f"{year}/{name}": read for year in years for name, read in years[year].items()
    }
    if len(years) == 1:
        aliases = {name: name.partition("/")[2] for name in readers_with_year}
        return Layout(
            "voc",
            directory.path,
            years.popitem()[1],
            aliases | _UNIONS,
            auxiliary_pattern=_AUXILIARY_PATTERN,
        )
    return (
        Layout(
            "voc", directory.path, readers_with_year, _UNIONS, auxiliary_pattern=_AUXILIARY_PATTERN
        )
        if years
        else None
    )


def _build_split_readers(
    directory: directory_scan.Directory, root: Path, images: Path | None
) -> dict[str, "partial[AnnotationBuilder]"]:
    image_sets, labels = directory.find_child("ImageSets"), directory.find_child("Annotations")
    image_directory = directory.find_child(*_IMAGE_DIRECTORIES)
    if not image_sets or not (labels or directory.find_child("JPEGImages")):
        return {}
    files = (image_sets.find_child("Main") or image_sets).list_files(".txt")
    lists = {path.stem: [path] for path in files if not _is_class_list(path)}
    if not lists:  # VoTT writes only the per-class lists
        for path in files:
            lists.setdefault(path.stem.rpartition("_")[2], []).append(path)
    xml_directory = labels.path if labels else directory.path / "Annotations"
    images = images or (image_directory.path if image_directory else directory.path / "JPEGImages")
    return {
        name: partial(_read_split, root, xml_directory, images, list_files)
        for name, list_files in lists.items()
    }


def _is_class_list(path: Path) -> bool:
    """Return whether `path` is a list for the classification task, like `cat_train.txt`."""
    if "_" not in path.stem:
        return False
    rows = directory_scan.read_file_head(path).splitlines()[:20]
    return all(re.fullmatch(rb"(\S.*\s(-1|0|1)|#.*)?\s*", row) for row in rows)


def find_in_directory(directory: directory_scan.Directory, images: Path | None) -> Layout | None:
    """Return the layout of XML files among or next to the images, possibly once per split."""
    pairs = {
        split.name: pair
        for split in directory.split_directories
        if (pair := _find_directory_pair(split))
    }
    if not pairs and (pair := _find_directory_pair(directory)):
        pairs = {"all": pair}
    if not pairs and (labels := directory.find_child("Annotations", "labels", "xml", "xmls")):
        image_directory = (directory.find_child(*_IMAGE_DIRECTORIES) or directory).path
        xml_children = [child for child in labels.subdirectories if child.has_files(".xml")]
        pairs = {
            split_directory.name: (
                split_directory.path,
                directory_scan.resolve_case_insensitive(image_directory / split_directory.name),
            )
            for split_directory in labels.split_directories
            if split_directory in xml_children
        }
        if xml_children and not pairs:
            pairs = {"all": (labels.path, image_directory)}
    lists = directory.split_lists if "all" in pairs else {}
    pairs = dict.fromkeys(lists, pairs["all"]) if lists else pairs
    readers = {
        name: partial(
            _read_split,
            directory.path,
            xml_directory,
            images or image_directory,
            [lists[name]] if lists else [],
        )
        for name, (xml_directory, image_directory) in pairs.items()
    }
    return Layout("voc", directory.path, readers) if readers else None


def _find_directory_pair(directory: directory_scan.Directory) -> tuple[Path, Path] | None:
    """Return the XML directory and the image directory of `directory`, or None."""
    labels = [child for child in directory.subdirectories if child.has_files(".xml")]
    if _has_annotations(directory):
        labels = [directory]
    if len(labels) != 1 or not _has_annotations(labels[0]):
        return None
    if labels[0].has_files(*directory_scan.IMAGE_SUFFIXES):
        return labels[0].path, labels[0].path
    # If `directory` is the XML directory itself, the images are usually in a sibling.
    parents = (
        [directory, directory_scan.Directory(directory.path.parent)]
        if labels[0] is directory
        else [directory]
    )
    standard_directories = [
        child for parent in parents if (child := parent.find_child(*_IMAGE_DIRECTORIES))
    ]
    image_directories = standard_directories or [
        child
        for child in directory.subdirectories
        if child.has_files(*directory_scan.IMAGE_SUFFIXES)
    ]
    return labels[0].path, (
        image_directories[0] if len(image_directories) == 1 or standard_directories else directory
    ).path


def _has_annotations(directory: directory_scan.Directory) -> bool:
    """Return whether `directory` has XML files, other than a single CVAT `annotations.xml`."""
    names = list(directory.iter_names(".xml"))
    if len(names) != 1:
        return bool(names)
    return b"<annotations" not in directory_scan.read_file_head(directory.path / names[0])


def _read_split(
    root: Path,
    xml_directory: Path,
    images: Path,
    lists: list[Path],
    file_tracker: directory_scan.FileTracker,
) -> AnnotationBuilder:
    builder = AnnotationBuilder("object", point_side=1.0)
    documents = {
        directory_scan.strip_suffix(name): name
        for name in file_tracker.find_files(xml_directory, (".xml",))
    }
    image_lookup = directory_scan.ImageLookup(
        file_tracker.find_files(images, directory_scan.IMAGE_SUFFIXES)
    )
    stems = _read_listed_stems(lists, documents, file_tracker) if lists else list(documents)
    if lists and detect_split_role(lists[0].stem) == "test":
        # VOC2012's test archive has XML for some images, but only for its other tasks.
        quantifier = all if _SERVER_SCORED.fullmatch(xml_directory.parent.name) else any
        builder.labelled = quantifier(stem in documents for stem in stems)
    # CVAT, which writes a label map, may write no XML for an image without objects.
    may_be_empty = file_tracker.exists(xml_directory.parent / "labelmap.txt")
    xml_prefix, image_prefix = (
        directory_scan.get_path_prefix(xml_directory, root),
        directory_scan.get_path_prefix(images, root),
    )
    labels: dict[str, int] = {}
    part_box_count = 0

    for stem in stems:
        document = documents.get(stem, f"{stem}.xml")
        path, tree = f"{xml_directory}/{document}", ElementTree.Element("annotation")
        if builder.labelled and stem in documents:
            try:
                tree = _parse_xml(path, file_tracker)
            except InputError as error:
                builder.problems.append(make_unreadable_problem(error))
        # `filename` becomes outdated when files are renamed, so the XML file's stem has priority.
        if len(matches := image_lookup.find_images(stem)) != 1:
            declared_name = directory_scan.get_basename(
                _get_text(tree, "filename").replace("\\", "/")
            )
            if (
                not matches
                and declared_name
                and directory_scan.strip_suffix(declared_name) not in documents
            ):
                matches = image_lookup.find_images(directory_scan.strip_suffix(declared_name))
            matches = [
                name for name in matches if directory_scan.get_basename(name) == declared_name
            ] or matches
        if len(matches) > 1:
            builder.add_error(path, f"could describe any of {', '.join(matches)}")
        file = image_prefix + (matches[0] if matches else f"{stem}.jpg")
        builder.add_image(file, stem, xml_prefix + document, _parse_image_size(tree))
        if builder.labelled and stem not in documents:
            kind = "no_label_file" if may_be_empty else "missing_annotation"
            builder.problems.append(
                Problem(kind, path, f"is missing, but {lists[0]} lists it", file)
            )
        if extra_box_count := _add_objects(builder, tree, path, labels):
            part_box_count += (file_part_count := len(tree.findall("object/part/bndbox")))
            if extra_box_count > file_part_count:
                message = (
                    f"has {extra_box_count - file_part_count} <bndbox> outside any <object> of "
                    "its <annotation>"
                )
                builder.problems.append(Problem("unread_boxes", path, message))

    if part_box_count:
        message = f"{part_box_count:,} boxes of an object's <part> not used: they are not objects"
        builder.problems.append(Problem(INFORMATIONAL_KIND, str(xml_directory), message))
    builder.categories = {name: (name, "") for name in labels}
    if not lists:
        used = set(builder.files)
        builder.problems += [
            Problem("unannotated", f"{images}/{name}", "has no XML file and is left out")
            for name in image_lookup.names
            if image_prefix + name not in used
        ]
    return builder


def _read_listed_stems(
    lists: list[Path], documents: dict[str, str], file_tracker: directory_scan.FileTracker
) -> list[str]:
    """Return the stems in a split's `lists`.

    A line may be a file name or an outdated path, with a flag.
    """
    stems = []
    for line in (
        line
        for path in lists
        for line in file_tracker.read_list_entries(path, documents.__contains__)
    ):
        stem = line if line in documents else re.sub(r"\s+(-1|0|1)$", "", line)
        if stem not in documents and stem.lower().endswith(
            (*directory_scan.IMAGE_SUFFIXES, ".xml")
        ):
            stem = directory_scan.strip_suffix(stem)
        stems.append(stem if stem in documents else directory_scan.get_basename(stem))
    return list(dict.fromkeys(stems))


def _parse_xml(path: str, file_tracker: directory_scan.FileTracker) -> ElementTree.Element:
    content = file_tracker.read_bytes(path, MAX_XML_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
    if b"<!ENTITY" in content.replace(b"\0", b""):  # UTF-16's zero bytes would hide it
        raise InputError("declares XML entities, which are not allowed", source=path)
    try:
        tree = ElementTree.fromstring(content)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        cause = "" if content.isascii() else "; if its encoding is not UTF-8, save it as UTF-8"
        raise InputError(f"is not valid XML: {error}{cause}", source=path) from None
    if tree.tag.lower() != "annotation":
        raise InputError(f"is not VOC XML: it starts with <{tree.tag}>", source=path)
    return tree


def _get_text(element: ElementTree.Element, tag: str) -> str:
    return element.findtext(tag, "").strip()


def _parse_image_size(tree: ElementTree.Element) -> tuple[float, float]:
    try:
        size = tree.findall("size")[0]
        return float(_get_text(size, "width")), float(_get_text(size, "height"))
    except (IndexError, ValueError):
        return 0, 0


def _add_objects(
    builder: AnnotationBuilder, tree: ElementTree.Element, path: str, labels: dict[str, int]
) -> int:
    """Add the objects of `tree`, and return the number of other boxes, such as `part` boxes."""
    extra_box_count = len(list(tree.iter("bndbox")))
    for object_number, element in enumerate(tree.findall("object"), 1):
        name, boxes = _get_text(element, "name"), element.findall("bndbox")
        difficult, extra_box_count = (
            _FLAGS.get(_get_text(element, "difficult").lower()),
            extra_box_count - len(boxes),
        )
        if not boxes and element.find("robndbox") is not None:
            builder.add_error(
                path, f"object {object_number} is an oriented box; export it as YOLOv8 OBB"
            )
        elif not name or not boxes:
            builder.add_error(path, f"object {object_number} has no {'bndbox' if name else 'name'}")
        elif difficult is None:
            builder.add_error(path, f"object {object_number} ({name}): difficult should be 0 or 1")
        else:
            for box in boxes:
                try:
                    x1, y1, x2, y2 = map(float, map(box.findtext, _CORNERS, _CORNER_DEFAULTS))
                except ValueError:
                    texts = list(map(box.findtext, _CORNERS, _CORNER_DEFAULTS))
                    message = f"the corners should be numbers: {texts}"
                    builder.add_error(path, f"object {object_number} ({name}): {message}")
                    continue
                label = labels.setdefault(name, len(labels))
                builder.add_object(
                    object_number, label, (x1 - 1, y1 - 1, x2, y2), difficult
                )  # 1-based
                if (attributes := element.find("attributes")) is not None:
                    builder.set_rotation(len(builder.labels) - 1, attributes.findtext(_ROTATION))
    return extra_box_count
