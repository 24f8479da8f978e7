import linecache
import sys
from textwrap import dedent

import pytest

from detectors import plugins
from detectors.base.errors import InputError
from detectors.config.components import compute_plugin_digests
from detectors.data.dataset import open_dataset
from detectors.engine.component_validation import validate_components
from detectors.engine.run_ids import build_checkpoint_chain
from detectors.engine.schedules import build_phases, get_learning_rate, sample_schedule
from detectors.models.build import validate_detector
from orchestrator.study.recipes import load_config

PACKAGE_FILES = {
    "lab/__init__.py": "from .necks import Gate\n",
    "lab/necks.py": """
        from lab.base import Base
        class Gate(Base):
            def gain(self):
                from . import late
                import beside
                return late.GAIN * beside.GAIN * super().gain()
        """,
    "lab/base.py": """
        import torch
        class Base(torch.nn.Module):
            def gain(self): return 2
        """,
    "lab/late.py": "GAIN = 2\n",
    "lab/unused.py": "GAIN = 2\n",
    "beside.py": "GAIN = 2\n",
}


@pytest.fixture(autouse=True)
def search_path_cleanup():
    """Teardown that clears the plugin search path."""
    yield
    plugins.set_search_path(None)


def write_plugin_files(directory, files, newline="\n", encoding="utf-8"):
    """Write `files` to `directory` and make it the plugin search path."""
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(dedent(text), encoding, newline=newline)
    plugins.set_search_path(directory)


def make_tiny_config(*overrides):
    """Return the resolved tiny recipe with `overrides`."""
    return load_config("tiny", ["model.size=48", *overrides]).resolve_defaults(8, "fp32", "voc07")


def load_gate_plugin():
    """Return the digests of the `lab:Gate` plugin and the gain that it computes."""
    config = make_tiny_config("model.neck.context=lab:Gate")
    return compute_plugin_digests(config), config.model.neck["context"].build("neck").gain()


@pytest.mark.parametrize("file", ["lab/base.py", "lab/late.py", "beside.py"])
def test_same_size_edit_changes_plugin_digest_and_behaviour(tmp_path, file):
    write_plugin_files(tmp_path, PACKAGE_FILES)
    before = load_gate_plugin()
    write_plugin_files(tmp_path, {file: PACKAGE_FILES[file].replace("2", "3")})
    after = load_gate_plugin()
    assert (before[1], after[1]) == (8, 12)
    assert before[0] != after[0]


def test_plugin_digest_ignores_directory_line_endings_and_unused_files(tmp_path):
    write_plugin_files(tmp_path / "one", PACKAGE_FILES)
    before = load_gate_plugin()
    write_plugin_files(tmp_path / "two", PACKAGE_FILES | {"lab/unused.py": ""}, "\r\n", "utf-8-sig")
    assert load_gate_plugin() == before
    assert plugins.load_plugin("lab:Gate").sources["beside"].file == tmp_path / "two" / "beside.py"


def test_loaded_plugin_is_cached_until_next_study(tmp_path):
    write_plugin_files(tmp_path, PACKAGE_FILES)
    before = load_gate_plugin()
    (tmp_path / "beside.py").write_text("GAIN = 5\n")
    assert load_gate_plugin() == before


def test_module_imported_before_edit_is_reloaded(tmp_path):
    write_plugin_files(tmp_path, {"early.py": "def rate(step, steps): return 1\n"})
    __import__("early")
    write_plugin_files(tmp_path, {"early.py": "def rate(step, steps): return 2\n"})
    assert plugins.load_plugin("early:rate").factory(0, 1) == 2


def test_plugin_sources_include_installed_package_of_base_class(tmp_path, monkeypatch):
    site = tmp_path / "site-packages"
    write_plugin_files(site, PACKAGE_FILES)
    plugins.set_search_path(None)
    monkeypatch.setattr(sys, "path", [*sys.path, str(site)])
    write_plugin_files(
        tmp_path / "study", {"mine.py": "from lab.base import Base\nclass Mine(Base): pass\n"}
    )
    file_names = {source.file.name for source in plugins.load_plugin("mine:Mine").sources.values()}
    assert file_names == {"mine.py", "__init__.py", "base.py", "necks.py", "late.py"}


@pytest.mark.parametrize(
    ("files", "name", "message"),
    [
        (
            {"yaml.py": "class Dumper: pass"},
            "yaml:Dumper",
            "'yaml' resolves to .*rename your module",
        ),
        (
            {"mine.py": "import code", "code.py": ""},
            "mine:A",
            "'code' resolves to .*rename your module",
        ),
        ({"mine.py": "class Gate: pass"}, "mine:gate", "did you mean 'Gate'"),
        ({"mine.py": "\n1 / 0"}, "mine:A", r"ZeroDivisionError.*\(mine.py, line 2\)"),
        ({"mine.py": "class A(:"}, "mine:A", r"SyntaxError.*mine.py, line 1"),
        ({"mine.py": "raise SystemExit"}, "mine:A", "SystemExit"),
        ({}, "absent:A", "No module named 'absent'"),
        ({}, "./mine.py:A", "should be module:Class"),
        ({}, "__main__:A", "put it in a file"),
        ({"mine.py": "def A(shapes, size=3): pass"}, "mine:A", "'size' is supplied"),
        ({"mine.py": "def A(x, /): pass"}, "mine:A", "'x' is positional-only or reserved"),
        ({"mine.py": "def A(x: 'Nope'): pass"}, "mine:A", "'Nope' is not defined"),
        ({"mine.py": "def A(width: int): pass"}, "mine:A", "context.width: is required"),
        ({"mine.py": "def A(): return 3"}, "mine:A", "should be an nn.Module.*mine:A"),
    ],
)
def test_unusable_plugin_is_rejected_with_reason(tmp_path, files, name, message):
    write_plugin_files(tmp_path, files)
    with pytest.raises(InputError, match=message):
        validate_detector(make_tiny_config(f"model.neck.context={name}").model, 3)


def test_plugin_parameters_become_config_options(tmp_path):
    source = "def A(shapes, gain=1, level: str = None, act=abs): return shapes, gain, level, act"
    write_plugin_files(tmp_path, {"mine.py": source})
    component = make_tiny_config("model.head={type: mine:A, gain: 0.5}").model.head
    assert component.build("head", shapes="given") == ("given", 0.5, None, abs)
    with pytest.raises(InputError, match=r"model.head.gain: should be a valid"):
        make_tiny_config("model.head={type: mine:A, gain: high}")
    with pytest.raises(InputError, match=r"did you mean 'model.head.gain'"):
        make_tiny_config("model.head={type: mine:A, gian: 2}")


SCHEDULES_SOURCE = """
    def linear(step, steps, *, floor: float = 0): return max(floor, 1 - step / steps)
    class Linear:
        def __call__(self, step, steps): return 1 - step / steps
    """


@pytest.mark.parametrize("name", ["linear", "Linear"])
def test_schedule_plugin_is_called_with_step_and_length(tmp_path, name):
    write_plugin_files(tmp_path, {"mine.py": SCHEDULES_SOURCE})
    config = make_tiny_config(f"train.schedule=mine:{name}", "train.lr=2", "train.warmup=10")
    validate_components(config, 3)
    phases = build_phases(config.train)
    assert [get_learning_rate(phases, step) for step in (5, 100, 300)] == pytest.approx(
        [1, 1.5, 0.5], 1e-5
    )
    assert sample_schedule(phases, 400)[-1] == (400, pytest.approx(2 / 400))


@pytest.mark.parametrize("change", ["train.steps=500", "train.schedule.floor=0.1", "train.lr=1"])
def test_schedule_plugin_shares_prefix_only_if_config_is_identical(tmp_path, change):
    write_plugin_files(tmp_path, {"mine.py": SCHEDULES_SOURCE})
    first, same, other = (
        build_checkpoint_chain(
            make_tiny_config("train.schedule=mine:linear", "train.warmup=0", *extra_overrides),
            "data",
        )
        for extra_overrides in ([], [], [change])
    )
    assert first == same
    assert first.get_segment_id(1) != other.get_segment_id(1)


FAULTY_SOURCE = """
    import random, numpy as np, torch
    from detectors.models.ssd.loss import MultiboxLoss
    from detectors.data.augment import PARTS
    class Loss(MultiboxLoss):
        def __init__(self, classes, *, defect=""):
            super().__init__()
            self.defect = defect
            self.gain = torch.nn.Parameter(torch.ones(1)) if defect == "learnt" else None
        def forward(self, *given):
            terms, count = super().forward(*given)
            if self.defect == "mean": terms["box"] = terms["box"] / count
            if self.defect == "shape": terms["box"] = terms["box"].repeat(2)
            return terms["box"] if self.defect == "bare" else (terms, count)
    def augment(size, mean_colour, *, defect=""):
        def apply(image, boxes, labels, rng):
            small, fractions, labels = PARTS["flip"](size, mean_colour)(image, boxes, labels, rng)
            if defect == "global": fractions = fractions + random.SystemRandom().random() / 100
            if defect == "empty": boxes.max()
            if defect == "pixels": fractions = boxes
            return image if defect == "size" else small, fractions, labels
        return apply
    def negative(step, steps): return 0.5 - step / steps
    def failing(step, steps): return 1 / step
    """


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("loss={type: mine:Loss, defect: mean}", "'box' is not finite on a batch with no boxes"),
        ("loss={type: mine:Loss, defect: shape}", r"'box' should be a tensor of shape \(\)"),
        ("loss={type: mine:Loss, defect: bare}", "should return a dict"),
        ("loss={type: mine:Loss, defect: learnt}", "has parameters"),
        ("augment={type: mine:augment, defect: size}", r"should be uint8 \(48, 48, 3\)"),
        ("augment={type: mine:augment, defect: pixels}", "as fractions"),
        ("augment={type: mine:augment, defect: global}", "randomness from `rng`"),
        ("augment={type: mine:augment, defect: empty}", "ValueError.*mine.py, line"),
        ("train.schedule=mine:negative", "returns the learning rate -.* at step 201"),
        ("train.schedule=mine:failing", "ZeroDivisionError"),
    ],
)
def test_faulty_plugin_is_reported_with_key_and_name(tmp_path, setting, message):
    write_plugin_files(tmp_path, {"mine.py": FAULTY_SOURCE})
    validate_components(make_tiny_config("loss=mine:Loss", "augment=mine:augment"), 3)
    with pytest.raises(InputError, match=message) as error:
        validate_components(make_tiny_config("train.warmup=0", setting), 3)
    assert setting.startswith(error.value.key) and "'mine:" in error.value.message


def test_dataset_plugin_digest_depends_on_yielded_annotations(tmp_path):
    from PIL import Image

    source = """
        import json
        class Listed:
            splits = ["train", "test"]
            def __init__(self, path, *, name: str = "cell"):
                self.path, self.name = path, name
            def read(self, split):
                for file, boxes in json.loads((self.path / f"{split}.txt").read_text()).items():
                    yield file, boxes, [self.name] * len(boxes)
        """
    for grey_level in range(3):
        Image.new("L", (40, 30), grey_level).save(tmp_path / f"{grey_level}.png")
    labels = {"train.txt": '{"1.png": [], "0.png": [[1, 2, 11, 22]]}', "test.txt": '{"2.png": []}'}
    write_plugin_files(tmp_path, {"mine.py": source} | labels)

    def open_plugin_dataset():
        override = "data.format={type: mine:Listed, name: spore}"
        return open_dataset(make_tiny_config(f"data.path={tmp_path}", override).data)

    first = open_plugin_dataset()
    assert (first.classes, first.protocol, len(first.eval)) == (("spore",), "coco", 1)
    assert first.train.boxes.tolist() == [[1, 2, 11, 22]]
    assert first.train.sizes.tolist() == [[40, 30]] * 2
    write_plugin_files(tmp_path, {"train.txt": '{"0.png": [[1, 2, 11, 23]], "1.png": []}'})
    assert open_plugin_dataset().train.digest != first.train.digest
    write_plugin_files(tmp_path, {"train.txt": '{"0.png": [[1, 2, 11]]}'})
    with pytest.raises(InputError, match=r"data.format: 0.png should have \(n, 4\) boxes"):
        open_plugin_dataset()


def test_traceback_formatting_is_not_tracked_as_file_read(tmp_path):
    write_plugin_files(
        tmp_path,
        {"noisy.py": "import traceback\ndef rate(step, steps): traceback.format_stack()\n"},
    )
    linecache.clearcache()
    plugins.load_plugin("noisy:rate").factory(0, 1)
    assert not plugins.get_files_read()
