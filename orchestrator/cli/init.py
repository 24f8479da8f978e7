"""`detsweep init`: a new study file for a dataset."""

import math
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from detectors.base.errors import InputError, translate_os_errors
from detectors.base.files import expand_user, make_absolute
from orchestrator.cli.data import (
    DatasetFormat,
    DatasetPath,
    EvalSplit,
    ImageDirectory,
    TrainSplit,
    format_unused_files,
    parse_data_config,
)

_STUDY_TEMPLATE = """\
# Which components of a detector help on this dataset?
# `detsweep plan` on this file lists its runs, and `detsweep run` trains them and prints the table.
name: {name}
base: {recipe}  # a small anchor-free detector; `detsweep list recipes` has the others

set:  # dotted keys over the recipe, for every row
  # {format} format; splits: {splits}. Paths are relative to this file.
{data}

  # Fitted to the training images and this machine. With another recipe, remove these lines.
{choices}
  # {cost}

factors:  # the first level of each is the baseline
  context:
    none: {{}}
    dilated: {{model.neck.context: {{type: context, level: c4, width: 24}}}}
  head:
    convs: {{}}
    multi_path: {{model.head: {{type: multi_path, paths: 8, width: 8, outputs: 8}}}}

design: grid  # or one_at_a_time, leave_one_out, cumulative
seeds: [0, 1, 2]  # or {{first: 3, most: 20}}, to add seeds until each comparison is conclusive
table: {{metrics: [{metric}]}}
"""
_TEMPLATE_RUN_COUNT = 12


def init_study(
    path: DatasetPath,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The study file to write. It must not exist.")
    ] = Path("study.yaml"),
    format: DatasetFormat = None,
    images: ImageDirectory = None,
    train: TrainSplit = None,
    evaluation: EvalSplit = None,
) -> None:
    """Write a commented study file for a dataset, with settings that are chosen for it."""
    import yaml

    from detectors.config.data import SYNTHETIC_DATASET_PATH
    from detectors.data.dataset import open_dataset, open_index
    from detectors.data.diagnostics import INFORMATIONAL_KIND
    from detectors.data.split_expressions import find_unused_splits, is_generated_holdout
    from detectors.data.unused_files import find_unused_files
    from detectors.evaluation.protocols import METRICS
    from orchestrator.cli.auto_config import RECIPE, choose_settings, describe_cost
    from orchestrator.study.resources import Hardware

    def quote_yaml(text: str) -> str:
        return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=math.inf).strip()

    def make_relative_path(input_path: str) -> str:
        relative = os.path.relpath(make_absolute(expand_user(input_path)), out.parent.resolve())
        return relative if relative.startswith(".") else f"./{relative}"

    if out.exists():
        raise InputError("already exists; name another file with --out", source=out)
    config = parse_data_config(
        path=path, format=format, images=images, train=train, eval=evaluation
    )
    dataset = open_dataset(lenient_config := config.model_copy(update={"skip_bad": True}))
    index = open_index(config)
    is_held_out = is_generated_holdout(index.layout.readers, dataset.eval.name)
    holdout_note = ", without the hold-out" if is_held_out else ""
    settings = {
        "path": (
            path if path == SYNTHETIC_DATASET_PATH else make_relative_path(path),
            f"{len(dataset.classes)} classes",
        ),
        "format": (format, ""),
        "images": (images and make_relative_path(images), ""),
        "train": (dataset.train.name, f"{len(dataset.train):,} images{holdout_note}"),
        "eval": (dataset.eval.name, f"{len(dataset.eval):,} images"),
    }
    lines = [
        f"  data.{key}: {quote_yaml(value)}  # {note}".removesuffix("  # ")
        for key, (value, note) in settings.items()
        if value
    ]
    lines.append("  # data.skip_bad: true  # skip missing or damaged images")
    hardware = Hardware.detect_local()
    choices = choose_settings(dataset.train, has_gpu=bool(hardware.nodes[0].gpus))
    cost = describe_cost(choices, lenient_config, _TEMPLATE_RUN_COUNT, hardware)
    text = _STUDY_TEMPLATE.format(
        recipe=RECIPE,
        choices="\n".join(f"  {choice}" for choice in choices),
        cost=cost,
        name=quote_yaml(out.stem),
        format=dataset.format,
        splits=quote_yaml(", ".join(index.layout.readers))[1:-1],
        data="\n".join(lines),
        metric=METRICS[dataset.protocol][0],
    )
    with translate_os_errors("written", out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("x", encoding="utf-8") as file:
            file.write(text)
    split_descriptions = (
        f"'{split.name}' ({len(split):,} images)" for split in (dataset.train, dataset.eval)
    )
    print(
        "{}: {} format. It trains on {} and scores on {}.".format(
            path, dataset.format, *split_descriptions
        )
    )
    diagnostics = [
        *find_unused_splits(index, dataset.train.name, dataset.eval.name),
        *find_unused_files(index),
    ]
    diagnostics += [problem for name in index.tracked_files for problem in index[name].problems]
    if unused := [
        str(problem) for problem in dict.fromkeys(diagnostics) if problem.kind == INFORMATIONAL_KIND
    ]:
        print(format_unused_files(unused, index.layout.root))
    try:
        for warning in open_dataset(config).warnings:
            print(f"warning: {warning}", file=sys.stderr)
    except InputError as error:
        print(f"warning: {error}", file=sys.stderr)
    study = shlex.quote(str(out))
    print(f"Fitted '{RECIPE}' to it:", *(f"  {choice}" for choice in choices), cost, sep="\n")
    print(f"Wrote {out}. Next: detsweep plan {study} for its runs, then detsweep run {study}")
