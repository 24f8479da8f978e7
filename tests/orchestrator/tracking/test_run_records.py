"""Conversion of user-defined names to MLflow keys."""

from orchestrator.tracking.run_records import escape_key


def test_distinct_names_get_distinct_keys():
    names = ["a+b", "a_2b_b", "a b", "a_b_c", "x" * 300, "x" * 301]
    keys = [escape_key(name) for name in names]
    assert len(set(keys)) == len(names)
    assert max(map(len, keys)) <= 200
    assert keys[2:4] == ["a b", "a_b_c"]
