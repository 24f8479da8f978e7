"""The gains that papers report, each with the rows that test it."""

from functools import cache
from typing import Any

from detectors.config.schema import Schema
from detectors.config.yaml_reader import read_yaml
from experiments import CLAIMS, STUDIES


class Claim(Schema):
    """A gain that a paper reports: one entry of a file in `experiments/claims`."""

    claim: str
    """The claim's title in the report."""
    study: str
    """The built-in study that tests the claim."""
    pair: tuple[str, str | dict[str, str]]
    """The improved row, and its reference: a row name, or the labels of a published row."""
    metric: str
    """The metric of the gain."""
    gain: float
    """The gain in percentage points, as stated or as the difference of two printed values."""
    names: tuple[str, ...] = ()
    """The config keys to which the paper attributes the gain."""
    across: str = ""
    """What else differs between the paper's two rows."""
    like_for_like: tuple[str, str] | None = None
    """A pair of rows that differ only in `names`."""

    @property
    def published_file(self) -> str:
        """The CSV file of the published table that the study cites."""
        return str(_read_study_document(self.study)["table"]["published"]["file"])

    @property
    def row_names(self) -> set[str]:
        return {row for row in (*self.pair, *(self.like_for_like or ())) if isinstance(row, str)}


@cache
def _read_study_document(name: str) -> Any:
    return read_yaml(STUDIES / f"{name}.yaml")


@cache
def load_claims() -> tuple[Claim, ...]:
    """Return the claims of all files in `experiments/claims`."""
    return tuple(
        Claim.parse(entry) for file in sorted(CLAIMS.glob("*.yaml")) for entry in read_yaml(file)
    )
