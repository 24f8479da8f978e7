"""The study's Tune callbacks. Their files go to the store, and their errors to the log."""

import logging
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray.tune import Callback
from ray.tune.logger import CSVLoggerCallback

from orchestrator.cluster import LoggerSettings
from orchestrator.cluster.trial import STAGE_ENDED
from orchestrator.study.loggers import BUILT_IN_LOGGERS

_MAX_DIRECTORY_NAME_LENGTH = 100
_log = logging.getLogger(__name__)


class _RedirectedTrial:
    """A Tune trial with another `local_path`. Tune's own is in Ray's temporary directory."""

    def __init__(self, trial: Any, parent_directory: Path) -> None:
        name = re.sub(r"[^\w=.+-]+", "_", str(trial), flags=re.ASCII)[:_MAX_DIRECTORY_NAME_LENGTH]
        self._trial, self.local_path = trial, str(parent_directory / f"{name}-{trial.trial_id}")

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_trial"), name)

    def __str__(self) -> str:
        return str(self._trial)

    def init_local_path(self) -> None:
        Path(self.local_path).mkdir(parents=True, exist_ok=True)


def _forward_hook(hook: Callable[..., None]) -> Callable[..., None]:
    return lambda self, **info: self._call_hook(hook.__name__, info)


class GuardedLogger(Callback):
    """Passes Tune's events to the logger `name`. Its first error is a warning; none is raised."""

    def __init__(self, name: str, settings: LoggerSettings) -> None:
        self._name, self._settings = name, settings
        self._callback: Callback | None = None
        self._trials: dict[str, _RedirectedTrial] = {}
        self._has_warned = False

    def setup(self, *_: Any, **info: Any) -> None:
        """Construct the logger and set it up. A failure disables it."""
        # The logger is constructed here because Tune pickles its callbacks before this call.
        if (directory := str(self._settings.import_directory)) not in sys.path:
            sys.path.append(directory)
        try:
            logger_class = pkgutil.resolve_name(BUILT_IN_LOGGERS.get(self._name, self._name))
            callback = logger_class(**self._settings.options_by_name[self._name])
            callback.setup(**info)
            self._callback = callback
        except (Exception, SystemExit) as error:
            self._report_error(error)

    on_step_begin = _forward_hook(Callback.on_step_begin)
    on_step_end = _forward_hook(Callback.on_step_end)
    on_trial_start = _forward_hook(Callback.on_trial_start)
    on_trial_result = _forward_hook(Callback.on_trial_result)
    on_trial_complete = _forward_hook(Callback.on_trial_complete)
    on_trial_error = _forward_hook(Callback.on_trial_error)
    on_experiment_end = _forward_hook(Callback.on_experiment_end)

    def _call_hook(self, hook_name: str, info: dict[str, Any]) -> None:
        if self._callback is None:
            return
        # The CSV logger takes its columns from the first result, which must have the scores.
        is_interim = "result" in info and not info["result"].get(STAGE_ENDED)
        if is_interim and isinstance(self._callback, CSVLoggerCallback):
            return
        try:
            if "trial" in info:
                info["trial"] = self._redirect_trial(info["trial"])
            getattr(self._callback, hook_name)(**info)
        except (Exception, SystemExit) as error:
            self._report_error(error)

    def _redirect_trial(self, trial: Any) -> _RedirectedTrial:
        if trial.trial_id not in self._trials:
            self._trials[trial.trial_id] = _RedirectedTrial(trial, self._settings.output_directory)
            self._trials[trial.trial_id].init_local_path()
        return self._trials[trial.trial_id]

    def _report_error(self, error: BaseException) -> None:
        if not self._has_warned:
            self._has_warned = True
            traceback.print_exception(error)
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            _log.warning(f"logger '{self._name}' failed, and the study continues: {reason}")
