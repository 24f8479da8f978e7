"""Components: classes or functions named in a recipe, whose parameters define their options."""

import importlib
import inspect
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_type_hints

from pydantic import BaseModel, BeforeValidator, ConfigDict, PrivateAttr, create_model
from pydantic_core import to_jsonable_python

from detectors import plugins
from detectors.base.errors import InputError, format_suggestion
from detectors.config.schema import Schema, get_added_options, make_validation_error


class ComponentKind(NamedTuple):
    """A category of component, such as backbone or optimizer."""

    key: str  # the config key that selects a component of this kind
    registry_module: str | None  # the module whose `PARTS` lists the built-in components
    supplied_arguments: tuple[str, ...]  # the positional parameters that the builder fills in


_MODEL_ARGUMENTS = ("shapes", "size", "classes", "pretrained")
_LOSS_ARGUMENTS = ("size", "classes")
COMPONENT_KINDS = {
    "backbone": ComponentKind("model.backbone", "detectors.models.backbones", _MODEL_ARGUMENTS),
    "neck": ComponentKind("model.neck.*", "detectors.models.necks", _MODEL_ARGUMENTS),
    "head": ComponentKind("model.head", "detectors.models.heads", _MODEL_ARGUMENTS),
    "anchors": ComponentKind("model.anchors", "detectors.models.ssd.anchors", _MODEL_ARGUMENTS),
    "assigner": ComponentKind("model.assigner", "detectors.models.ssd.assigners", _LOSS_ARGUMENTS),
    "class_loss": ComponentKind(
        "model.class_loss", "detectors.models.ssd.class_losses", _LOSS_ARGUMENTS
    ),
    "box_loss": ComponentKind("model.box_loss", "detectors.models.ssd.box_losses", _LOSS_ARGUMENTS),
    "torchvision": ComponentKind(
        "model.torchvision", "detectors.models.torchvision.architectures", _MODEL_ARGUMENTS
    ),
    "detector": ComponentKind(
        "model.detector",
        "detectors.models.huggingface.adapter",
        ("size", "classes", "class_names", "pretrained"),
    ),
    "loss": ComponentKind("loss", "detectors.models.ssd.loss", _LOSS_ARGUMENTS),
    "augment": ComponentKind("augment", "detectors.data.augment", ("size", "mean_colour")),
    "mix": ComponentKind("mix", "detectors.data.augment.mixing", ("size",)),
    "schedule": ComponentKind(
        "train.schedule", "detectors.engine.schedules", ("lr", "start", "step", "steps")
    ),
    "optimizer": ComponentKind("train.optimizer", "detectors.engine.optimizers", ("parameters",)),
    "dataset": ComponentKind("data.format", None, ("path",)),
    "runner": ComponentKind("runner", None, ()),
}
# The type hint of an unannotated parameter, by the type of its default.
_HINT_BY_DEFAULT_TYPE: dict[type, Any] = {bool: bool, int: int | float, float: float, str: str}
_OPTION_TYPES = (bool, int, float, str, list, tuple, dict, type(None))


class Component(BaseModel):
    """A component's `type` and options, with all defaults filled in."""

    model_config = ConfigDict(frozen=True, extra="allow")

    type: str
    """Name of a built-in component, or `module:Class` for a plugin."""
    _added: dict[str, Any] = PrivateAttr(default_factory=dict)  # see `Added`

    @property
    def options(self) -> dict[str, Any]:
        """The options by name, without `type`."""
        return dict(self.model_extra or {})

    @property
    def is_plugin(self) -> bool:
        return ":" in self.type

    def get_factory(self, kind: str) -> Any:
        """Return the class or function that `type` names. `kind` is a key of `COMPONENT_KINDS`."""
        return _find_factory(kind, self.type)

    def build(self, kind: str, **supplied: Any) -> Any:
        """Construct the component, passing the `supplied` values that it requests."""
        factory = self.get_factory(kind)
        options = dict(build_options_schema(kind, factory).model_validate(self.options))
        requested_names = _list_supplied_names(kind, factory)
        if (
            "step" in requested_names
        ):  # a schedule defined as a plain function of `step` and `steps`

            def evaluate_schedule(step: int, steps: int) -> Any:
                step_arguments = supplied | {"step": step, "steps": steps}
                return factory(
                    **{name: step_arguments[name] for name in requested_names}, **options
                )

            return evaluate_schedule
        arguments = {name: supplied[name] for name in requested_names if name in supplied}
        # A dataset is identified by the content that it yields, so its files are not tracked.
        with plugins.track_data_files(kind != "dataset"):
            return factory(**arguments, **options)


@contextmanager
def annotate_component_errors(key: str, component: Component) -> Iterator[None]:
    """Activate `component`, and convert any error in the block to an InputError under `key`.

    The key of an InputError that the component raises is relative to its own options.
    """
    try:
        with activate_config_plugins(component):
            yield
    except InputError as error:
        if error.key and error.key.startswith(key):
            raise
        full_key = f"{key}.{error.key}" if error.key else key
        raise InputError(f"{error.message} (in '{component.type}')", full_key) from None
    except (Exception, SystemExit) as error:
        reason = plugins.describe_error(error)
        raise InputError(f"'{component.type}' cannot be built here: {reason}", key) from error


def find_plugin_components(config: object, key: str = "") -> dict[str, Component]:
    """Return the plugin components nested in `config`, by dotted key."""
    if isinstance(config, Component):
        return {key: config} if config.is_plugin else {}
    children = dict(config).items() if isinstance(config, BaseModel | dict) else ()
    per_child = (
        find_plugin_components(child, f"{key}.{name}".lstrip(".")) for name, child in children
    )
    return {key: component for components in per_child for key, component in components.items()}


def load_plugins(config: object) -> dict[str, plugins.Plugin]:
    """Load the plugins that `config` uses, and return them by type name."""
    return {
        component.type: _load_plugin(component.type)
        for component in find_plugin_components(config).values()
    }


def find_plugin_root(config: object) -> tuple[Path | None, str]:
    """Return the import directory of the first plugin that is not installed, and its file there."""
    for plugin in load_plugins(config).values():
        if plugin.directory and not plugins.is_installed(plugin.directory):
            return plugin.directory, str(
                plugin.sources[plugin.module].file.relative_to(plugin.directory)
            )
    return None, ""


def compute_plugin_digests(config: object) -> dict[str, str]:
    """Return the source digest of each plugin that `config` uses, by type name."""
    return {name: plugin.digest for name, plugin in load_plugins(config).items()}


def activate_config_plugins(config: object) -> AbstractContextManager[None]:
    """Return the context manager in which to run the plugins that `config` uses."""
    return plugins.activate_plugins(list(load_plugins(config).values()))


def dump_for_hashing(settings: BaseModel, exclude: Collection[str] = ()) -> dict[str, Any]:
    """Dump `settings` for a run id, without `exclude` or `Added` options at legacy values."""

    def prune(value: object, dumped: Any) -> None:
        if isinstance(value, BaseModel):
            added = value._added if isinstance(value, Component) else get_added_options(type(value))
            for name, legacy_value in added.items():
                if name in dumped and dumped[name] == to_jsonable_python(legacy_value):
                    del dumped[name]
        for name, child in dict(value).items() if isinstance(value, BaseModel | dict) else ():
            if name in dumped:
                prune(child, dumped[name])

    dumped_settings = settings.model_dump(mode="json", exclude=set(exclude))
    prune(settings, dumped_settings)
    return dumped_settings


def get_built_in_components(kind: str) -> dict[str, Any]:
    """Return the factories of the built-in components of `kind`, by name."""
    module_name = COMPONENT_KINDS[kind].registry_module
    return importlib.import_module(module_name).PARTS if module_name else {}


def _load_plugin(name: str) -> plugins.Plugin:
    """Load the plugin `name`. A failure is a validation error for the component's `type` key."""
    try:
        return plugins.load_plugin(name)
    except InputError as error:
        raise make_validation_error("type", error.message) from error.__cause__


def _find_factory(kind: str, name: str) -> Any:
    if ":" in name:
        return _load_plugin(name).factory
    factories = get_built_in_components(kind)
    if name not in factories:
        raise make_validation_error(
            "type", f"unknown {kind} '{name}'; {format_suggestion(name, factories)}"
        )
    return factories[name]


@cache
def _list_supplied_names(kind: str, factory: Any) -> list[str]:
    arguments = inspect.signature(factory).parameters.values()
    positional = [a.name for a in arguments if a.kind is a.POSITIONAL_OR_KEYWORD]
    return [name for name in positional if name in COMPONENT_KINDS[kind].supplied_arguments]


@cache
def build_options_schema(kind: str, factory: Any) -> type[Schema]:
    """Return a schema of the parameters of `factory` that the builder does not supply."""
    function = factory.__init__ if inspect.isclass(factory) else factory
    hints = get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    for name, argument in inspect.signature(factory).parameters.items():
        default = ... if argument.default is argument.empty else argument.default
        if argument.kind is argument.POSITIONAL_ONLY or name == "type":
            raise TypeError(f"'{name}' is positional-only or reserved, so a recipe cannot set it")
        if name in _list_supplied_names(kind, factory):
            if default not in (..., None) and name != "pretrained":
                remedy = "drop its default, or put it after * to make it an option"
                raise TypeError(f"'{name}' is supplied to every {kind}; {remedy}")
        elif argument.kind in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY) and (
            # Other defaults, such as classes, are fixed.
            default is ... or isinstance(default, _OPTION_TYPES)
        ):
            hint = hints.get(name, _HINT_BY_DEFAULT_TYPE.get(type(default), Any))
            fields[name] = (hint | None if default is None else hint, default)
    return create_model(factory.__name__, __base__=Schema, **fields)


def resolve_component(kind: str, raw_config: object) -> Component:
    """Validate `raw_config`, a type name or a mapping with `type`, as a component of `kind`."""
    if isinstance(raw_config, Component):
        return raw_config
    if isinstance(raw_config, str):
        raw_config = {"type": raw_config}
    if not isinstance(raw_config, Mapping):
        raise make_validation_error(
            "", f"should be a mapping with a 'type', not {raw_config!r:.60}"
        )
    options = dict(raw_config)
    name = options.pop("type", None)
    if not isinstance(name, str):
        raise make_validation_error("type", f"is required, as the name of the {kind}")
    factory = _find_factory(kind, name)
    try:
        schema = build_options_schema(kind, factory)
    except Exception as error:
        reason = str(error).partition(". ")[0]
        raise make_validation_error(
            "type", f"the arguments of '{name}' cannot be options: {reason}"
        ) from error
    validated = schema.model_validate(options)
    component = Component(type=name, **validated.model_dump(mode="json"))
    component._added = get_added_options(schema)
    return component


BackboneComponent = Annotated[Component, BeforeValidator(partial(resolve_component, "backbone"))]
NeckComponent = Annotated[Component, BeforeValidator(partial(resolve_component, "neck"))]
HeadComponent = Annotated[Component, BeforeValidator(partial(resolve_component, "head"))]
AnchorsComponent = Annotated[Component, BeforeValidator(partial(resolve_component, "anchors"))]
AssignerComponent = Annotated[Component, BeforeValidator(partial(resolve_component, "assigner"))]
ClassLossComponent = Annotated[Component, BeforeValidator(partial(resolve_component, "class_loss"))]
BoxLossComponent = Annotated[Component, BeforeValidator(partial(resolve_component, "box_loss"))]
TorchvisionComponent = Annotated[
    Component, BeforeValidator(partial(resolve_component, "torchvision"))
]
DetectorComponent = Annotated[Component, BeforeValidator(partial(resolve_component, "detector"))]
LossComponent = Annotated[Component, BeforeValidator(partial(resolve_component, "loss"))]
AugmentComponent = Annotated[Component, BeforeValidator(partial(resolve_component, "augment"))]
MixComponent = Annotated[Component, BeforeValidator(partial(resolve_component, "mix"))]
ScheduleComponent = Annotated[Component, BeforeValidator(partial(resolve_component, "schedule"))]
OptimizerComponent = Annotated[Component, BeforeValidator(partial(resolve_component, "optimizer"))]
