import pytest

from detectors.base.errors import InputError
from detectors.config.yaml_reader import parse_yaml, read_yaml

CLEAN_YAML = "name: café study\nset:\n  train.lr: 1e-3  # rate\n  train.steps: 10\nseeds: [0, 1]\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1e-3", 0.001),
        ("5E+2", 500.0),
        (".5", 0.5),
        ("120_000", 120000),
        ("on", "on"),
        ("no", "no"),
        ("true", True),
        ("07+12", "07+12"),
        ("010", "010"),
        ("1:30", "1:30"),
        ("2007-01-01", "2007-01-01"),
        ("", None),
    ],
)
def test_parse_yaml_resolves_scalar_types(text, expected):
    actual = parse_yaml(f"key: {text}", "test")["key"]
    assert (actual, type(actual)) == (expected, type(expected))


def test_parse_yaml_keeps_keys_as_strings():
    assert list(parse_yaml("{on: 1, true: 2, 1e-3: 3, 0.10: 4}", "")) == [
        "on",
        "true",
        "1e-3",
        "0.10",
    ]


def test_parse_yaml_supports_anchors_and_merge_keys():
    assert parse_yaml("a: &x {p: 1, q: 2}\nb: {<<: *x, q: 3}", "")["b"] == {"p": 1, "q": 3}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_YAML.encode("utf-8-sig"),
        CLEAN_YAML.encode("utf-16"),
        CLEAN_YAML.replace("\n", "\r\n").encode(),
        CLEAN_YAML.replace("\n", "\n\n").encode(),
        CLEAN_YAML.replace("\n", "\t\n\t\n").encode(),
        CLEAN_YAML.replace(": ", ":\t").replace("  #", "\t#").replace(", ", ",\t").encode(),
        CLEAN_YAML.replace("\n  ", "\n\t").encode(),
        CLEAN_YAML.replace("\n  ", "\n\xa0\xa0").replace(": ", ":\xa0").encode(),
    ],
)
def test_read_yaml_accepts_encoding_and_whitespace_variants(tmp_path, content):
    (tmp_path / "study.yaml").write_bytes(content)
    assert read_yaml(tmp_path / "study.yaml") == parse_yaml(CLEAN_YAML, "clean")


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("set:\n  a: 1\n  a: 2\n", "f.yaml: set.a: duplicate key, given again on line 3"),
        ("a:\n  b: 1\nc:\n\td: 2\n", "f.yaml: line 4: .* tabs and spaces"),
        ("a: [1, 2\n", "f.yaml: line 2: not valid YAML"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (ALIAS_BOMB, "limit of 1,000,000 values"),
        ("a: &a [*a]", "limit of 50 levels"),
        ("[" * 5000, "limit of 50 levels"),
        ("name: café".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_parse_yaml_rejects_invalid_content(content, message):
    with pytest.raises(InputError, match=message):
        parse_yaml(content, "f.yaml")
