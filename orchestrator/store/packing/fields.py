"""The allow-list of record fields. A field that is not listed here is never packed."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from pydantic import BaseModel

from detectors.config.data import DataConfig, ExpectedDataset
from detectors.config.evaluation import EvalConfig
from detectors.config.model import ModelConfig
from detectors.config.run import RunConfig
from detectors.config.train import TrainConfig
from orchestrator.store import manifest, records
from orchestrator.store.caveats import Caveat
from orchestrator.store.plugin_snapshots import SnapshotRecord
from orchestrator.study.loader import StudySpec
from orchestrator.study.seeds import SeedRule
from orchestrator.study.table_spec import PublishedSpec, TableSpec


class Content(Enum):
    """The kind of content in a field.

    `RecordFilter` applies its rule to each string in the field.
    """

    LITERAL = auto()  # numbers, digests, keywords and class names, which are copied
    NAME = auto()  # the user's names, which are copied unless generated from a setting's path
    TEXT = auto()  # sentences, in which absolute paths become file names
    SETTING = auto()  # values with no fixed schema; absolute paths and URLs become file names
    OUTLINE = auto()  # settings by factor and level, as shortened in a `StudySummary`
    SOURCE_FILES = auto()  # digests by the path of a plugin's file
    FAILURE = auto()  # an exception's message, which may hold anything


@dataclass(frozen=True)
class Omitted:
    """A field that is excluded. `placeholder` is written instead, since readers may require it."""

    placeholder: Any = None


@dataclass(frozen=True)
class ByName:
    """A mapping from the user's names to records of `record_type`."""

    record_type: type[BaseModel]


# A record type stands for one such record, or a list of them.
Rule = Content | Omitted | ByName | type[BaseModel]


def _list_fields(
    literals: str = "", *, user_names: str = "", open_settings: str = "", **other_rules: Rule
) -> dict[str, Rule]:
    """Build a record type's allow-list.

    The first three arguments are field names, separated by spaces.
    """
    groups = {Content.LITERAL: literals, Content.NAME: user_names, Content.SETTING: open_settings}
    rules = {field: content for content, fields in groups.items() for field in fields.split()}
    return {**rules, **other_rules}


_DATA_FIELDS = _list_fields(
    "digest protocol labelled classes", user_names="name", split=Content.TEXT
)

PACKED_FIELDS: dict[type[BaseModel], dict[str, Rule]] = {
    # The manifest
    manifest.Manifest: _list_fields(
        "design scale limit precision ran is_outdated",
        user_names="name factors overridden as_published edited_keys",
        description=Content.TEXT,
        caveats=Caveat,
        removed_seeds=manifest.RemovedSeed,
        table=TableSpec,
        rows=manifest.RowRef,
        search=manifest.SearchRef,
        imported=ByName(manifest.ImportedRow),
        seed_rule=SeedRule,
        outline=manifest.StudySummary,
        origin=manifest.PlanOrigin,
    ),
    Caveat: _list_fields("kind", user_names="rows", message=Content.TEXT),
    manifest.RemovedSeed: _list_fields("run_id score former_scores", user_names="row label"),
    manifest.RowRef: _list_fields(
        user_names="name levels dataset", data=manifest.DataRef, runs=manifest.RunRef
    ),
    manifest.RunRef: _list_fields("id seed evaluation steps stretches fold"),
    manifest.DataRef: _DATA_FIELDS,
    manifest.ImportedRow: _list_fields(
        "images_missed given",
        open_settings="files",
        cuts=manifest.DetectionLimits,
        device=Content.TEXT,
    ),
    manifest.DetectionLimits: _list_fields("lowest_score most_per_image by_score by_count"),
    manifest.SearchRef: _list_fields(
        "sampler pruner trials_wanted device_hours retrain_seeds",
        objectives=manifest.Objective,
        rows=manifest.RowSearch,
    ),
    manifest.Objective: _list_fields("metric direction"),
    manifest.RowSearch: _list_fields(
        "best timed_on finished",
        user_names="row optuna_study",
        data=manifest.DataRef,
        trials=manifest.TrialRef,
    ),
    manifest.TrialRef: _list_fields(
        "number state values scores schedule steps_spent device_hours earlier_attempts",
        user_names="row",
        open_settings="params",
        reason=Content.FAILURE,
        runs=manifest.RunRef,
    ),
    manifest.StudySummary: _list_fields(
        user_names="conditions", open_settings="recipe", changes=Content.OUTLINE
    ),
    manifest.PlanOrigin: _list_fields(
        "file command has_errors",
        folder=Omitted("."),
        part_files=Omitted({}),
        data=manifest.DataFingerprint,
        results=manifest.ResultsFingerprint,
    ),
    manifest.DataFingerprint: _list_fields("digests", config=DataConfig),
    manifest.ResultsFingerprint: _list_fields("digest", open_settings="patterns"),
    SeedRule: _list_fields("first most"),
    TableSpec: _list_fields(
        "metrics per_class layout transpose decimals differences compare effects margin label",
        user_names="reference",
        published=PublishedSpec,
        caption=Content.TEXT,
        names=Content.NAME,
    ),
    PublishedSpec: _list_fields(
        "file protocol train_images test_images labels",
        user_names="rows",
        source=Content.TEXT,
        note=Content.TEXT,
        reduced=Content.TEXT,
    ),
    # A run's records
    records.RunState: _list_fields("state step time", reason=Content.FAILURE),
    records.Provenance: _list_fields(
        "trial training_version data_digest trunk stretches extends_from load evaluation started"
        " weights_checksum weights_sha256 best_step",
        user_names="study row levels",
        open_settings="setup",
        files=Content.SOURCE_FILES,
        attempts=records.Attempt,
        weights_version=Omitted(),
    ),
    records.Attempt: _list_fields(
        "started from_step workers threads device versions steps_trained seconds seconds_starting"
        " images_per_second input_wait_share",
        host=Omitted(""),
        placement=Omitted([]),
        compiling=Omitted(),
    ),
    records.ImportRecord: _list_fields(
        "seed evaluation started snapshot_key data_digest",
        user_names="study row levels",
        open_settings="file runner",
        files=Content.SOURCE_FILES,
    ),
    records.MetricHistory: _list_fields("curve scores"),
    records.Result: _list_fields(
        "metrics per_class error_curves submission classes parameters macs macs_version"
        " train_images time",
        data=records.ScoredData,
        settings=EvalConfig,
    ),
    records.ScoredData: _DATA_FIELDS | _list_fields("images"),
    records.Latency: _list_fields("device threads precision forward_ms total_ms spread_ms network"),
    SnapshotRecord: _list_fields("digests text_digests read folder named_by_text"),
    # A run's configuration
    RunConfig: _list_fields(
        "seed",
        open_settings="loss augment mix init",
        model=ModelConfig,
        data=DataConfig,
        train=TrainConfig,
        eval=EvalConfig,
    ),
    ModelConfig: _list_fields(
        "size bn_momentum predictor_gain other_classes resize",
        open_settings="backbone neck head anchors assigner class_loss box_loss torchvision"
        " detector",
    ),
    DataConfig: _list_fields(
        "holdout holdout_seed folds fold limit skip_bad allow_overlap classes",
        open_settings="path format images train eval val",
        expect=ExpectedDataset,
    ),
    ExpectedDataset: _list_fields("classes images protocol"),
    TrainConfig: _list_fields(
        "steps epochs batch accumulate lr warmup warmup_in milestones_in warmup_lr ema clip_norm"
        " freeze_bn freeze lr_scale mix_until keep_best precision compile log_every"
        " checkpoint_every checkpoint_seconds",
        open_settings="optimizer schedule",
    ),
    EvalConfig: _list_fields(
        "score_threshold candidates nms_iou per_class per_image clip protocol coco_backend"
        " black_out errors every"
    ),
    # The study file
    StudySpec: _list_fields(
        "seeds keep_gb",
        user_names="name design exclude",
        open_settings="base set factors datasets search",
        loggers=Omitted({}),  # their options may hold credentials
        description=Content.TEXT,
        table=TableSpec,
    ),
}

# The metadata of a weights file.
WEIGHTS_METADATA_FIELDS = _list_fields("classes plugins read checksum", config=RunConfig)
