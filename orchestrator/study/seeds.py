"""The rule form of a study's `seeds` key."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from detectors.config.schema import Schema, make_validation_error


class SeedRule(Schema):
    """A rule that adds seeds to a row until its comparisons are conclusive."""

    first: Annotated[int, Field(ge=2)] = 3
    """The number of seeds that every row starts with."""
    most: Annotated[int, Field(le=100)] = 20
    """The maximum number of seeds for a row."""

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.most < self.first:
            raise make_validation_error(
                "most", f"should be at least seeds.first, which is {self.first}"
            )
        return self
