"""The scanner's findings in an archive's content, and the user's `--allow` and `--omit` options."""

from collections.abc import Collection
from dataclasses import dataclass, field
from importlib.util import decode_source
from pathlib import Path, PurePosixPath

from detectors.base.errors import InputError
from orchestrator.store.packing.scanner import Scanner

OMITTED = "omitted"  # the packed value of an option that is named by --omit
_MAX_LISTED_FINDINGS = 20


@dataclass
class Review:
    """`allowed` has option names and `FILE:LINE`s. `omitted` has option names and file names."""

    scanner: Scanner
    allowed: Collection[str]
    omitted: Collection[str]
    study_files: list[Path]  # searched for the line of a suspicious value
    _findings: dict[str, str] = field(default_factory=dict)  # messages, by argument of --allow

    def check_value(self, option: str, value: str, record_name: str) -> str:
        """Return what to pack for the `value` of `option`, which is in the file `record_name`."""
        if option in self.omitted:
            return OMITTED
        if option in self.allowed or option in self._findings:
            return value
        if description := self.scanner.scan_setting(option, value):
            location = self._find_line(value) or record_name
            self._add_finding(f"{location}: '{option}'", description, option, option)
        return value

    def check_python(self, file_name: str, content: bytes) -> None:
        """Record a finding for each suspicious line in `content`, the source of `file_name`."""
        for line, description in self.scanner.scan_python(decode_source(content)).items():
            location = f"{file_name}:{line}"
            self._add_finding(f"{file_name}, line {line},", description, location, file_name)

    def check_external_path(self, file_name: str, snapshot_path: PurePosixPath) -> None:
        """Check the path of a file from outside the plugin's directory, such as ../blocks.py."""
        directories = [name for name in snapshot_path.parent.parts[1:] if name != "up"]
        if len(directories) > 1 or self.scanner.private_names.intersection(directories):
            subject = f"the path of {file_name}"
            self._add_finding(subject, "private directory names", file_name, file_name)

    def check_plugin_state(self, state_text: str, run_id: str) -> None:
        """Scan `state_text`. The checksum of the weights covers it, so it cannot be shortened."""
        for description in self.scanner.scan_python(state_text).values():
            subject = f"the plugin state in the weights of run {run_id}"
            self._add_finding(subject, description, run_id, run_id)

    def raise_for_findings(self) -> None:
        """Raise an InputError that lists the findings, if there are any."""
        if not self._findings:
            return
        lines = list(self._findings.values())[:_MAX_LISTED_FINDINGS]
        if remaining_count := len(self._findings) - len(lines):
            lines.append(f"  and {remaining_count:,} more")
        hint = "--omit excludes an item; for a false positive, --allow includes it unchanged."
        raise InputError("\n".join(["the archive was not written:", *lines, hint]))

    def _add_finding(self, subject: str, description: str, allow: str, omit: str) -> None:
        if allow not in self.allowed:
            message = f"  {subject} seems to hold {description} (--omit {omit}, or --allow {allow})"
            self._findings.setdefault(allow, message)

    def _find_line(self, value: str) -> str | None:
        for file in self.study_files:
            for number, line in enumerate(file.read_bytes().splitlines(), 1):
                if value.encode(errors="replace") in line and not line.lstrip().startswith(b"#"):
                    return f"{file.name}, line {number}"
        return None
