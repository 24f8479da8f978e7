"""Detection of private content in plugin source and settings, without false positives."""

from pathlib import Path

import pytest

from orchestrator.store.packing.failure_messages import truncate_failure_message
from orchestrator.store.packing.scanner import Scanner
from orchestrator.study.locations import map_setting_strings, shorten_setting

ROOT = Path(__file__).parents[3]
HEX = "0123456789abcdef" * 2


@pytest.mark.parametrize(
    "line",
    [
        'API_KEY = "open-sesame"',
        'db_password: str = "hunter2"',
        f"# WANDB_API_KEY={HEX} python train.py",
        '# SLACK_TOKEN: "made-up-1111-2222"',
        f'wandb.login(key="{HEX}")',
        f'settings = {{"accessToken": "{HEX}"}}',
        'os.environ["MLFLOW_TRACKING_PASSWORD"] = "hunter2"',
        'token = os.environ.get("HF_TOKEN", "made-up-value")',
        f'login("hf_{"aB" * 17}")',
        f'headers = {{"Authorization": "Bearer {HEX}"}}',
        'url = "https://ada:hunter2@example.org/a"',
        'url = "https://example.org/a?X-Amz-Signature=abc"',
        'url = "http://10.1.2.3:5000"',
        'print("from-the-environment")',
        'priors = torch.load("/scratch/jdoe/priors.pt")',
        "# copied from jdoe@gpu7:/srv/code/neck.py",
        "# only runs on kestrel",
        "# data is on gpu7.lab.internal",
        "# ssh -p 22 jdoe@gpu7",
        'requests.get(url, auth=("jdoe", "hunter2"))',
    ],
)
def test_private_content_is_reported_with_its_line(line, monkeypatch):
    monkeypatch.setenv("COMET_API_KEY", "from-the-environment")
    assert list(Scanner(["kestrel.example.org"]).scan_python(f"x = 1\n{line}\ny = 2\n")) == [2]


@pytest.mark.parametrize(
    "line",
    [
        'name = "hf_rtdetr-r50vd-coco-o365"',
        'cache_key = "sk-resnet50-fpn-imagenet-pretrained"',
        "tokens = self.embed(patches2)",
        'tokens = "abcdefgh12345678"',
        'token = os.environ["HF_TOKEN"]',
        'api_key = os.environ.get("WANDB_API_KEY", "")',
        'TOKEN_VARIABLE = api_key = "WANDB_API_KEY"',
        "# export HF_TOKEN=<yours>, or HF_TOKEN=$TOKEN2",
        'cls_token, pad_token = "[CLS]", "<|endoftext|>"',
        'key = "backbone.layer1.0.conv1.weight"',
        f'sha256 = "{HEX}"',
        'password = getpass("Password: ")',
        'url = f"https://{user}:{password}@example.org"',
        "# see https://github.com/facebookresearch/detr/blob/main/models/detr.py",
        'node, label = "/backbone/conv1/Conv", "/m/01g317"',
        'images = root + "/data/images" or f"{root}/data/images"',
        "#!/usr/bin/env python",
        "kestrel = width / height / 2",
    ],
)
def test_ordinary_code_is_not_reported(line):
    assert Scanner(["kestrel"]).scan_python(f"{line}\n") == {}


def test_real_model_code_is_not_reported():
    import timm

    files = [*ROOT.glob("examples/*/*.py"), *ROOT.glob("detectors/models/**/*.py")]
    files += [Path(timm.__file__).parent / f"models/{name}.py" for name in ("eva", "beit", "cait")]
    scanner = Scanner([])
    scanner_findings = {file.name: scanner.scan_python(file.read_text()) for file in files}
    assert {name: lines for name, lines in scanner_findings.items() if lines} == {}


@pytest.mark.parametrize(
    ("option", "value", "is_private"),
    [
        ("api_key", "open-sesame", True),
        ("note", f"hf_{'aB' * 17}", True),
        ("db_host", "osprey", True),
        ("note", "kestrel", True),
        ("name", "hf_rtdetr-r50vd-coco-o365", False),
        ("token", "cls", False),
        ("key", "layer4.2.conv3", False),
    ],
)
def test_scanner_reports_only_private_settings(option, value, is_private):
    assert bool(Scanner(["kestrel"]).scan_setting(option, value)) == is_private


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("/nfs/jdoe/my data/", "my data"),
        ("/home/jdoe", "~"),
        ("~jdoe/priors.json", "priors.json"),
        (r"C:\Users\jdoe\a.json", "a.json"),
        ("jdoe@gpu7:/srv/a.pth", "a.pth"),
        ("s3://id:pass/word@nas.lab/jdoe/a.pth?sig=a.b", "a.pth"),
        ("https://hooks.example.org/services/T0/B0/secret", "URL"),
        ("--priors=/nfs/jdoe/a.json --fast", "--priors=a.json --fast"),
        ("facebook/detr-resnet-50", "facebook/detr-resnet-50"),
        ("hf_hub:timm/resnet18.a1_in1k", "hf_hub:timm/resnet18.a1_in1k"),
        ("../results/seed*.json", "../results/seed*.json"),
    ],
)
def test_locations_become_file_names(value, expected):
    assert shorten_setting(value) == expected


def test_class_names_are_not_locations():
    settings = {"data.classes": ["/m/01g317"], "data.path": "/m/01g317"}
    shortened = map_setting_strings(settings, "set", lambda _, text: shorten_setting(text), str)
    assert shortened == {"data.classes": ["/m/01g317"], "data.path": "01g317"}


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", None),
        ("no progress for 600 s (resources.hang_seconds)", None),
        ("a node was lost", None),
        ("ConnectionError: cannot resolve osprey", "ConnectionError: cannot resolve …"),
        ("OSError: no route to 10.1.2.3", "OSError: no route to …"),
        ("lost on gpu-17.example.org", "lost on …"),
        (f"ValueError: rejected {HEX}", "ValueError: rejected …"),
    ],
)
def test_failure_messages_keep_only_plain_words(message, expected):
    assert truncate_failure_message(message, ()) == (expected or message)
