"""The `model` command."""

import json

import pytest


def test_model_prints_parameter_mac_and_anchor_counts_as_json(cli):
    result = cli("model", "lrf300", "--classes", 80, "--no-latency", "--json")
    expected = {"parameters": 77_062_496, "macs": 53_022_412_800, "anchors": 11_620}
    assert (result.returncode, json.loads(result.stdout)) == (0, expected)


@pytest.mark.parametrize("is_busy", [False, True])
def test_model_latency_reports_device_and_whether_it_was_busy(cli, monkeypatch, is_busy):
    monkeypatch.setattr("detectors.inference.latency.is_device_busy", lambda device: is_busy)
    monkeypatch.setattr("detectors.inference.latency._TARGET_SECONDS", 0)
    command = ("model", "tiny", "--classes", 2, "--set", "model.size=[32, 48]")
    report = json.loads(cli(*command, "--json").stdout)
    assert report["anchors"] == 6 * (24 + 6 + 2)
    assert report["device_busy"] is is_busy
    assert min(report["forward_ms"], report["total_ms"]) > 0
    text = cli(*command).stdout
    assert report["device"] in text
    assert text.count("(busy device)") == 2 * is_busy


def test_model_rejects_config_that_cannot_be_built(cli):
    result = cli("model", "tiny", "--classes", 2, "--set", "model.anchors.sizes=[8, 9]")
    assert result.returncode == 2
    assert "model.anchors.sizes: has 2 values" in result.stderr
