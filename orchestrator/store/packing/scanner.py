"""Detecting secrets and private names in text that would be packed. It never changes the text."""

import getpass
import io
import os
import re
import socket
import tokenize
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from orchestrator.study.locations import PATH_IN_TEXT

_MIN_SECRET_LENGTH = 8
_TOKEN_FORMAT = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:hf_|gh[pousr]_)[A-Za-z0-9]{30}|github_pat_\w{30}|glpat-[\w-]{20}"
    r"|sk-[\w-]*[A-Za-z0-9]{20}|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{35}|xox[a-z]-\d[\w-]{10}"
    r"|eyJ[\w-]{10,}\.eyJ|Bearer (?=[\w.-]*\d)[\w.-]{16}|hooks\.slack\.com/services/\w+/)"
    r"|auth\s*=\s*\w*\(\s*[\"'][^\"'\n]+[\"'],\s*[\"'][^\"'\n{<]"
    r"|wandb login\s+(?:--\S+\s+)*[0-9a-f]{40}|-----BEGIN [A-Z ]*PRIVATE KEY"
)
_URL = re.compile(r"[A-Za-z][\w+.-]*://(?:(?P<login>[^\s/\"']+)@)?[^\s\"'`)>]*")
_URL_CREDENTIAL = re.compile(r"(?i)[?&][\w-]*(?:secret|password|token|sig|signature|key)=[\w%]")
_INTERNAL_HOST = re.compile(r"[\w-]+|[\d.]+|.*\.(?:local|internal|lan|lab|corp|intranet|svc)")
_INTERNAL_DOMAIN = re.compile(
    r"(?<![\w.-])(?:[\w-]+\.){2,}(?:internal|lan|corp|intranet)(?![\w(-])"
)
_REMOTE_LOGIN = re.compile(r"\b(?:ssh|scp|sftp|rsync)\b[^\n@]*\s(?!git@)[\w.-]+@[\w.-]+")
_ASSIGNMENTS = (
    # NAME = "value", NAME: str = "value", "NAME": "value", environ["NAME"] = "value"
    re.compile(
        r"(?<![\w-])(?P<name>[A-Za-z_][\w-]*)[\"']?\]?[ \t]*(?::[\w \[\]|.]+)?[:=](?!=)\s*\(?\s*"
        r"[rb]?(?P<quote>\"\"\"|[\"'])(?P<value>[^\n]*?)(?P=quote)"
    ),
    # environ.get("NAME", "value")
    re.compile(r"\([\"'](?P<name>[A-Z_0-9]+)[\"'],\s*(?:default=)?[\"'](?P<value>[^\"'\n]*)"),
)
# NAME=value and NAME: value. In code that is a variable, so it applies to comments and strings.
_UNQUOTED_ASSIGNMENT = re.compile(
    r"(?<![\w-])-{0,2}(?P<name>[A-Za-z_][\w-]*)[ \t]*[:=][ \t]*"
    r"(?P<value>(?=\S*\d)[\w+/=!@#%^&*-]+)(?![^\s\"',;])"
)
_PASSWORD_NAME = re.compile(r"(?:.*_)?(?:password|passwd|passphrase|secret|credentials?)")
_API_KEY_NAME = re.compile(
    r"(?:.*_)?(?:(?:api|access|secret|private|auth|license|hf|hub|wandb|github|slack|bot)"
    r"_?(?:key|token)(?:_id)?)"
)
_AMBIGUOUS_NAME = re.compile(r"(?:.*_)?(?:key|token|auth)")
_MODEL_TOKEN_NAME = re.compile(r".*(?:cls|class|pad|mask|[be]os|unk|sep|pool|image|special)_token")
_PLACEHOLDER = re.compile(r"[A-Z]+(?:_[A-Z]+)+|[<\[{$].*|[x*.]*|(?i:your[_ -].*|none|null)")
_RANDOM_RUN = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z0-9]{20}")
_IDENTITY_OPTION = re.compile(r"(?:.*_)?(?:host|host_?name|server|user|user_?name|login)")
_DATA_ROOTS = frozenset(
    {"home", "Users", "Volumes", "scratch", "mnt", "media", "data", "datasets", "nfs", "lustre"}
    | {"gpfs", "work", "workspace", "project", "projects", "storage", "srv", "cluster"}
)
_SYSTEM_ROOTS = frozenset({"bin", "dev", "etc", "lib", "proc", "sys", "usr"})
# Default account and host names identify nobody, and are common words.
_GENERIC_NAMES = frozenset(
    {"root", "user", "admin", "ubuntu", "runner", "ray", "app", "test", "dev", "default", "local"}
    | {"localhost", "head", "worker", "node", "server", "master", "main", "gpu", "cpu", "vm"}
)


def is_secret(name: str, value: str) -> bool:
    """Return True if `value`, assigned to the variable or option `name`, seems to be a secret."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    if _PLACEHOLDER.fullmatch(value):
        return False
    if _PASSWORD_NAME.fullmatch(name):
        return not value.endswith((":", ": "))  # a prompt
    if len(value) < _MIN_SECRET_LENGTH or " " in value or _MODEL_TOKEN_NAME.fullmatch(name):
        return False
    if _API_KEY_NAME.fullmatch(name):
        return True
    has_digits = name.endswith("token") and bool(re.search(r"\d{4}", value))
    return bool(_AMBIGUOUS_NAME.fullmatch(name) and (has_digits or _RANDOM_RUN.search(value)))


class Scanner:
    """Detects private content.

    Its descriptions never quote the content, since errors are logged.
    """

    def __init__(self, host_names: Iterable[str]) -> None:
        """`host_names` are those of the machines that trained the runs."""
        hosts = {socket.gethostname(), *host_names}
        names = {*hosts, *(host.partition(".")[0] for host in hosts), Path.home().name}
        with suppress(OSError, KeyError):  # a container's user may have no name
            names.add(getpass.getuser())
        self.private_names = {name for name in names - _GENERIC_NAMES if re.search(r"\D.", name)}
        alternatives = "|".join(map(re.escape, self.private_names)) or "(?!)"
        self._private_name = re.compile(rf"(?<![\w-])(?:{alternatives})(?![\w-])")
        self._environment_secrets = [
            value
            for name, value in os.environ.items()
            if len(value) >= _MIN_SECRET_LENGTH and is_secret(name, value)
        ]

    def scan_setting(self, option: str, value: str) -> str | None:
        """Return what the `value` of `option` seems to hold, or None."""
        if is_secret(option, value):
            return "a secret"
        if _IDENTITY_OPTION.fullmatch(option.lower()) and value not in ("", *_GENERIC_NAMES):
            return "a host or user name"
        return None if option == "type" else self.scan_text(value)

    def scan_text(self, text: str) -> str | None:
        """Return what `text` seems to hold, or None."""
        matches = (*self._find_literals(text), *self._find_in_prose(text))
        return next((description for _, description in matches), None)

    def scan_python(self, source: str) -> dict[int, str]:
        """Return what each suspicious line of `source` seems to hold, by line number."""
        matches = (*self._find_literals(source), *_find_paths(source))
        by_line: dict[int, str] = {}
        for offset, description in matches:
            by_line.setdefault(source.count("\n", 0, offset) + 1, description)
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            if token.type in (tokenize.COMMENT, tokenize.STRING, tokenize.FSTRING_MIDDLE):
                for offset, description in self._find_in_prose(token.string):
                    line = token.start[0] + token.string.count("\n", 0, offset)
                    by_line.setdefault(line, description)
        return dict(sorted(by_line.items()))

    def _find_literals(self, text: str) -> Iterator[tuple[int, str]]:
        for match in _TOKEN_FORMAT.finditer(text):
            yield match.start(), "a secret"
        for secret in self._environment_secrets:
            for match in re.finditer(re.escape(secret), text):
                yield match.start(), "the value of a secret environment variable"
        for pattern in _ASSIGNMENTS:
            yield from _find_assigned_secrets(pattern, text)
        for match in _URL.finditer(text):
            login = match["login"]
            if (login not in (None, "git") and "{" not in login) or _URL_CREDENTIAL.search(
                match[0]
            ):
                yield match.start(), "a URL with a credential"
            elif _has_internal_host(match[0]):
                yield match.start(), "a URL with an internal host name"

    def _find_in_prose(self, text: str) -> Iterator[tuple[int, str]]:
        yield from _find_assigned_secrets(_UNQUOTED_ASSIGNMENT, text)
        for pattern in (self._private_name, _INTERNAL_DOMAIN, _REMOTE_LOGIN):
            for match in pattern.finditer(text):
                yield match.start(), "a host or user name"


def _find_assigned_secrets(pattern: re.Pattern[str], text: str) -> Iterator[tuple[int, str]]:
    for match in pattern.finditer(text):
        if is_secret(match["name"], match["value"]):
            yield match.start("value"), "a secret"


def _has_internal_host(url: str) -> bool:
    with suppress(ValueError):
        parts = urlsplit(url)
        host = parts.hostname or "localhost"
        is_remote = parts.scheme != "hf" and host not in ("localhost", "127.0.0.1")
        return is_remote and bool(_INTERNAL_HOST.fullmatch(host))
    return False


def _find_paths(source: str) -> Iterator[tuple[int, str]]:
    """Find the absolute file system paths.

    Skip strings such as "/backbone/conv1/Conv", and suffixes such as `root + "/data/x"`.
    """
    for match in PATH_IN_TEXT.finditer(source):
        prefix, _, remainder = match[0].removeprefix("file://").partition("/")
        root = remainder.partition("/")[0]
        is_suffix = source[: match.start() - 1].rstrip().endswith("+")
        is_real = root in _DATA_ROOTS or (root not in _SYSTEM_ROOTS and Path("/", root).is_dir())
        if prefix != "~" and not is_suffix and (prefix or is_real):
            yield match.start(), "an absolute path"
