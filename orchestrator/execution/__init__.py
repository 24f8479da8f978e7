"""Running a study from start to end, and showing its progress."""
