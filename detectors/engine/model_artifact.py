"""A trained detector as one file: its weights, config and classes."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from detectors import plugins
from detectors.base.errors import InputError
from detectors.base.seeding import seed_temporarily
from detectors.base.storage import Location
from detectors.config.components import (
    activate_config_plugins,
    compute_plugin_digests,
    find_plugin_components,
    load_plugins,
)
from detectors.config.run import RunConfig
from detectors.models.build import build_detector
from detectors.models.detector import Detector
from detectors.models.transfer import WeightsFile
from detectors.ops.initialization import build_uninitialized
from detectors.ops.tensors import copy_to_cpu, get_state_tensors, load_tensors, select_by_prefix
from detectors.plugins import PluginState

_PLUGIN_STATE_PREFIX = "parts/"


class PluginVersionError(InputError):
    """A plugin, or a file that it reads, differs from the one the weights were trained with."""


@dataclass(frozen=True)
class ModelArtifact:
    """A detector with the config and the class names that are needed to rebuild it."""

    detector: Detector
    config: RunConfig
    classes: tuple[str, ...]

    def dump_tensors(self, plugin_state: PluginState | None = None) -> dict[str, Tensor]:
        """Return the tensors to save, with the plugin state that inference needs.

        `plugin_state` is the trainer's, and tracks what plugins hold outside the state dict.
        """
        tensors = {
            name: copy_to_cpu(value) for name, value in get_state_tensors(self.detector).items()
        }
        dumped = plugin_state.dump_for_inference(self.detector) if plugin_state else {}
        return tensors | {_PLUGIN_STATE_PREFIX + name: value for name, value in dumped.items()}

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        """Load the result of `dump_tensors` into the detector, and set it to eval mode."""
        detector = self.detector
        load_tensors(
            detector, {n: v for n, v in tensors.items() if not n.startswith(_PLUGIN_STATE_PREFIX)}
        )
        detector.to(memory_format=torch.channels_last).eval()
        plugin_state = PluginState(load_plugins(self.config).values(), {"model": detector})
        plugin_state.load(select_by_prefix(_PLUGIN_STATE_PREFIX, tensors), detector.device)

    def to_weights_file(self, plugin_state: PluginState | None = None) -> WeightsFile:
        """Return the weights and their metadata in stored form."""
        # `data` and `init` hold local paths, so they are excluded.
        config = self.config.model_dump(mode="json", exclude={"data", "init"})
        if options := self.detector.saved_options():
            config["model"]["detector"] |= options
        metadata = {"config": config, "classes": self.classes}
        metadata["plugins"] = compute_plugin_digests(self.config.model)
        if metadata["plugins"]:
            metadata["read"] = sorted(plugins.get_files_read().values())
        return WeightsFile(self.dump_tensors(plugin_state), metadata)

    @classmethod
    def load(
        cls, file: Location, device: torch.device, digest_aliases: Collection[tuple[str, str]] = ()
    ) -> Self:
        """Rebuild the detector saved in `file` on `device`.

        Raise PluginVersionError if a plugin has changed. `digest_aliases` has pairs of a plugin's
        digest and an equivalent one that `file` may record.
        """
        weights = WeightsFile.read(file)
        config, classes = (
            RunConfig.parse(weights.metadata["config"]),
            tuple(weights.metadata["classes"]),
        )
        for name, plugin in load_plugins(config.model).items():
            aliases = (alias for digest, alias in digest_aliases if digest == plugin.digest)
            if weights.metadata["plugins"][name] not in (
                plugin.digest,
                plugin.text_digest,
                *aliases,
            ):
                raise PluginVersionError(
                    f"was trained with another version of '{name}'", source=file
                )
        build = partial(build_detector, config.model, classes, pretrained=False)
        # A plugin may derive unsaved values from its initial weights.
        with activate_config_plugins(config), seed_temporarily(config.seed):
            detector = (
                build()
                if find_plugin_components(config)
                else build_uninitialized(build, config.seed)
            )
        if "read" in weights.metadata:
            for path, digest in plugins.get_files_read().items():
                if digest not in weights.metadata["read"]:
                    raise PluginVersionError(
                        f"was trained with another version of {path}", source=file
                    )
        artifact = cls(detector.to(device), config, classes)
        artifact.load_state(weights.tensors)
        return artifact
