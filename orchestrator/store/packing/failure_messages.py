"""The prefix of a failure message that may be written to an archive.

An exception can quote any path, address or credential, so only plain words and numbers are allowed.
"""

import re
from collections.abc import Collection

from pydantic import BaseModel

from detectors.config.data import DataConfig
from detectors.config.evaluation import EvalConfig
from detectors.config.model import ModelConfig
from detectors.config.train import TrainConfig
from orchestrator.study.resources import Resources

_PLAIN_WORD = re.compile(
    r"[A-Za-z][a-z]{0,19}|[A-Z]{2,6}|[KMGT]iB|NaN|[A-Z][A-Za-z]*(?:Error|Exception|Exit)"
    r"|-?\d{1,9}(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?%?"
)
# The word after one of these may be a name or a credential, however plain it is.
_PRECEDES_PRIVATE_VALUE = re.compile(
    r"(?i)host(name)?|node|server|user(name)?|login|account|password|passphrase|secret|token|key"
    r"|connect(ing|ion)?|resolve|reach|denied"
)
_SECTIONS: dict[str, type[BaseModel]] = {
    "data": DataConfig,
    "eval": EvalConfig,
    "model": ModelConfig,
    "train": TrainConfig,
    "resources": Resources,
}
_SETTING_KEYS = {f"{name}.{key}" for name, type_ in _SECTIONS.items() for key in type_.model_fields}
_FIXED_MESSAGES = ("a node was lost",)


def truncate_failure_message(message: str, private_names: Collection[str]) -> str:
    """Return `message` up to its first word that is not plain, or is one of `private_names`."""
    if message in _FIXED_MESSAGES:
        return message
    previous_word = ""
    for match in re.finditer(r"\S+", message):
        word = match[0].strip("()[],.:;!?")
        is_plain = not word or _PLAIN_WORD.fullmatch(word) or word in _SETTING_KEYS
        if (
            not is_plain
            or word in private_names
            or _PRECEDES_PRIVATE_VALUE.fullmatch(previous_word)
        ):
            return f"{message[: match.start()]}…"
        previous_word = word
    return message
