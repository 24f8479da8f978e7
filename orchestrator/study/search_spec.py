"""The `search` key of a study file."""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from detectors.base.errors import InputError, format_suggestion
from detectors.config.run import Seed
from detectors.config.schema import Schema, make_validation_error

MAX_TRIALS = 10_000
_DEFAULT_TRIALS = 20
_DEFAULT_RETRAIN_SEED_COUNT = 3

Label = bool | int | float | str | None  # what Optuna can store as a choice
Direction = Literal["maximize", "minimize"]


class Dimension(Schema):
    """One entry of `search.space`: a range, a list of choices, or all the levels of a factor."""

    low: int | float | None = None
    """The lower bound of a range, inclusive."""
    high: int | float | None = None
    """The upper bound of a range, inclusive."""
    log: bool = False
    """Whether the range is sampled on a logarithmic scale."""
    step: PositiveInt | PositiveFloat | None = None
    """The spacing of a grid from `low` to `high`. It must divide their difference."""
    type: Literal["int", "float"] | None = None
    """The number type of a range. Default: inferred from the bounds and the searched key."""
    choices: list[Any] | dict[str, Any] | None = None
    """The values to choose from: a list, or a mapping from display names to values."""
    plus: str | None = None
    """Another entry of the space, whose value is added to this one's."""
    when: dict[str, Any] = Field(default_factory=dict)
    """The values that other entries or factors must have for this entry to be sampled."""

    @model_validator(mode="after")
    def _check_range_or_choices(self) -> Self:
        if self.low is None or self.high is None:
            if self.low is not None or self.high is not None:
                raise make_validation_error("low" if self.low is None else "high", "is required")
            if self.log or self.step or self.type:
                raise make_validation_error(
                    "", "'log', 'step' and 'type' belong to a range, with low and high"
                )
            if self.choices is not None and not self.choices:
                raise make_validation_error("", "has no choices")
            if isinstance(self.choices, list) and len(self.options) < len(self.choices):
                raise make_validation_error("", "lists a choice twice")
            return self
        if self.choices is not None:
            raise make_validation_error("", "give low and high, or choices, not both")
        if self.low >= self.high:
            raise make_validation_error("low", f"should be below high, which is {self.high:g}")
        if self.log and self.low <= 0:
            raise make_validation_error("low", "should be above 0 on a log scale")
        if self.log and self.step:
            raise make_validation_error("step", "cannot be combined with log")
        steps = (self.high - self.low) / self.step if self.step else 1
        if abs(steps - round(steps)) > 1e-6 or round(steps) < 1:
            raise make_validation_error(
                "step", f"should divide high - low, which is {self.high - self.low:g}"
            )
        if self.type == "int" and any(n % 1 for n in (self.low, self.high, self.step or 1)):
            raise make_validation_error("type", "an integer range needs whole numbers")
        return self

    @property
    def options(self) -> dict[Label, Any]:
        """Each choice, keyed by its label in Optuna and in tables."""
        if isinstance(self.choices, dict):
            return dict(self.choices.items())
        choices = self.choices or []
        kinds = [c.get("type") if isinstance(c, Mapping) else c for c in choices]

        def make_label(choice: Any, kind: Any) -> Label:
            if isinstance(choice, Label):
                return choice
            if isinstance(kind, str) and kinds.count(kind) == 1:
                return kind
            return json.dumps(choice, default=str, ensure_ascii=False).replace('"', "")

        return {
            make_label(choice, kind): choice for choice, kind in zip(choices, kinds, strict=True)
        }


class _TypedSpec(Schema):
    """A sampler or pruner may be given by its name alone."""

    @model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, raw_value: Any) -> Any:
        names = get_args(cls.model_fields["type"].annotation)
        raw_value = raw_value if isinstance(raw_value, Mapping) else {"type": raw_value or "none"}
        if (name := raw_value.get("type", names[0])) not in names:
            raise make_validation_error(
                "", f"unknown name '{name}'; {format_suggestion(str(name), names)}"
            )
        return raw_value


class SamplerSpec(_TypedSpec):
    """The Optuna sampler that suggests trials."""

    type: Literal["tpe", "random", "qmc"] = "tpe"
    """The algorithm: tree-structured Parzen estimator, random, or scrambled Sobol (`qmc`)."""
    startup: PositiveInt = 10
    """The number of random trials before TPE starts."""


class PrunerSpec(_TypedSpec):
    """The Optuna pruner that stops unpromising trials early."""

    type: Literal["asha", "median", "none"] = "asha"
    """The algorithm: asynchronous successive halving, the median rule, or no pruning."""
    min_steps: PositiveInt | None = None
    """The step of the first rung. Default: a run's steps / reduction² (asha), or `every`."""
    reduction: Annotated[int, Field(ge=2)] = 3
    """For asha, the ratio between rungs' steps. One trial in this many passes each rung."""
    every: PositiveInt | None = None
    """For the median rule, the steps between rungs. Default: a fifth of a run."""
    startup: PositiveInt = 5
    """For the median rule, the number of completed trials before pruning starts."""


class RetrainSpec(Schema):
    """Training of a search's best settings at full length, for scoring on `data.eval`."""

    seeds: Annotated[int, Field(gt=0, le=100)] | tuple[Seed, ...] = _DEFAULT_RETRAIN_SEED_COUNT
    """The number of new seeds, or a list of seeds."""
    top: PositiveInt | None = None
    """The number of best trials to retrain. Default: one, or the whole Pareto front."""
    base: bool = False
    """Whether to also train the untuned settings, as a row to compare with."""

    @field_validator("seeds")
    @classmethod
    def _check_distinct_seeds(cls, seeds: int | tuple[int, ...]) -> int | tuple[int, ...]:
        if isinstance(seeds, tuple) and not 0 < len(seeds) == len(frozenset(seeds)):
            raise make_validation_error("", "should be a count, or a list of different seeds")
        return seeds


class SearchSpec(Schema):
    """A hyperparameter search, which runs separately for each row."""

    space: Annotated[dict[str, Dimension], Field(min_length=1)]
    """The range or choices of each searched dotted key or factor."""
    objective: Annotated[dict[str, Direction | None], Field(max_length=2)] = Field(
        default_factory=dict
    )
    """One or two metrics, each with an optional direction. Default: the protocol's first metric."""
    trials: Annotated[int, Field(gt=0, le=MAX_TRIALS)] | None = None
    """The number of trials for each row. Default: 20, or no limit with `device_hours`."""
    device_hours: PositiveFloat | None = None
    """The training budget of each row, in device hours. No trial starts once it is spent."""
    sampler: SamplerSpec = Field(default_factory=SamplerSpec)
    """The sampler's name, or a mapping with its `type` and options."""
    pruner: PrunerSpec = PrunerSpec(type="none")
    """The pruner's name, or a mapping with its `type` and options. Default: no pruning."""
    seed: Seed = 0
    """The sampler's random seed."""
    first: Literal["base"] | None = None
    """`base` makes the untuned settings the first trial. They must lie in the space."""
    split: str | None = None
    """The split on which trials are scored. Default: a hold-out from the training split."""
    length: Annotated[float, Field(gt=0, le=1)] = 1.0
    """A trial's length, as a fraction of a full run's. Warm-up and milestones scale with it."""
    retrain: RetrainSpec | None = None
    """Retraining of the best settings: `true`, a seed count, a list of seeds, or a mapping."""

    @property
    def trial_budget(self) -> int | None:
        """The number of trials for each row, or None if only `device_hours` limits them."""
        return self.trials or (None if self.device_hours else _DEFAULT_TRIALS)

    @field_validator("space", mode="before")
    @classmethod
    def _flatten_space(cls, raw_value: object) -> object:
        if not isinstance(raw_value, Mapping):
            return raw_value
        space: dict[str, dict[str, Any]] = {}
        for key, entry in _flatten_entries(raw_value, ""):
            # `--set search.space.KEY.high=...` is nested, and is merged into the entry for KEY.
            same_kind = ("choices" in entry) == ("choices" in space.get(key, {}))
            space[key] = (space.get(key, {}) if same_kind else {}) | entry
        for key, entry in space.items():
            try:
                Dimension.parse(entry)
            except InputError as error:
                raise make_validation_error(
                    ".".join(filter(None, [key, error.key])), error.message
                ) from None
        return space

    @field_validator("objective", mode="before")
    @classmethod
    def _normalize_objective(cls, raw_value: object) -> object:
        directions: dict[Any, Any] = {}
        for item in raw_value if isinstance(raw_value, list) else [raw_value or {}]:
            if not isinstance(item, Mapping):
                directions[str(item)] = None
            elif "metric" in item and item.keys() <= {"metric", "direction"}:
                directions[str(item["metric"])] = item.get("direction")
            else:
                directions |= item
        if len(directions) > 2:
            raise make_validation_error("", f"takes one or two metrics, not {len(directions)}")
        abbreviations = {"max": "maximize", "min": "minimize"}
        return {
            metric: abbreviations.get(str(direction), direction)
            for metric, direction in directions.items()
        }

    @model_validator(mode="before")
    @classmethod
    def _expand_retrain_short_form(cls, raw_value: Any) -> Any:
        retrain = raw_value.get("retrain") if isinstance(raw_value, Mapping) else None
        if isinstance(retrain, bool):
            return {**raw_value, "retrain": {} if retrain else None}
        return (
            {**raw_value, "retrain": {"seeds": retrain}}
            if isinstance(retrain, int | list)
            else raw_value
        )


def _flatten_entries(mapping: Mapping, prefix: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, entry in mapping.items():
        key = f"{prefix}{name}"
        if isinstance(entry, list):
            yield key, {"choices": entry}
        elif entry in (None, {}, "all"):
            yield key, {}
        elif not isinstance(entry, Mapping):
            raise make_validation_error(
                key, f"should be {{low, high}} or a list of choices, not {entry!r:.60}"
            )
        elif (Dimension.model_fields.keys() - {"type"}).isdisjoint(entry):
            yield from _flatten_entries(entry, f"{key}.")
        else:
            yield key, dict(entry)
