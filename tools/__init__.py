"""Development tools, which are not included in the wheel."""
