"""Running a user's code reproducibly. Code outside this package imports only this module.

`load_plugin` imports `module:Class` from the directories given to `set_search_path`, and returns it
with the digest of its sources. Run it inside `activate_plugins`. `track_accesses` records the files
that it reads, and `PluginState` saves and restores its attributes.
"""

from typing import TYPE_CHECKING, Any

from detectors.plugins.dry_run_inputs import classify_inputs
from detectors.plugins.file_access_tracking import (
    collect_training_reads,
    compute_content_digest,
    track_data_files,
)
from detectors.plugins.input_digests import (
    compute_input_digest,
    exclude_outputs,
    format_key,
    join_key,
    make_key_relative,
    split_key,
)
from detectors.plugins.input_tracking import Accesses, AccessTracker, track_accesses
from detectors.plugins.loader import (
    Plugin,
    activate_plugins,
    describe_error,
    get_files_read,
    load_plugin,
    set_search_path,
)
from detectors.plugins.path_literals import find_literal_inputs
from detectors.plugins.source_digests import PROJECT_PACKAGES, collect_sources, is_installed

if TYPE_CHECKING:
    from detectors.plugins.plugin_state import PluginState

__all__ = [
    "PROJECT_PACKAGES",
    "AccessTracker",
    "Accesses",
    "Plugin",
    "PluginState",
    "activate_plugins",
    "classify_inputs",
    "collect_sources",
    "collect_training_reads",
    "compute_content_digest",
    "compute_input_digest",
    "describe_error",
    "exclude_outputs",
    "find_literal_inputs",
    "format_key",
    "get_files_read",
    "is_installed",
    "join_key",
    "load_plugin",
    "make_key_relative",
    "set_search_path",
    "split_key",
    "track_accesses",
    "track_data_files",
]


def __getattr__(name: str) -> Any:
    """Import `PluginState` on first use, since it alone needs torch."""
    if name != "PluginState":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from detectors.plugins.plugin_state import PluginState

    return PluginState
