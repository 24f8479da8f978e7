import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch

from detectors.config.evaluation import PostprocessConfig
from detectors.inference.latency import is_device_busy, measure_latency
from detectors.ops.devices import get_device_name
from tests.detectors.model_helpers import build_seeded_detector
from tests.devices import needs_cuda

CPU = torch.device("cpu")
IDLE_THEN_BUSY_SCRIPT = """
import torch
square = torch.ones(4096, 4096).cuda()
print(flush=True)
input()
while True:
    (square @ square).sum().item()
"""


def test_latency_is_in_milliseconds_for_one_image():
    detector, batch_sizes = build_seeded_detector("tiny", "model.size=32"), set()

    def delay_forward(head, args, feature_maps):
        batch_sizes.add(len(feature_maps["c3"]))
        time.sleep(0.1)

    detector.head.register_forward_hook(delay_forward)
    image = np.zeros((30, 50, 3), np.uint8)
    latency = measure_latency(detector, image, PostprocessConfig(), CPU, "bf16")
    assert latency["device"] == get_device_name(CPU)
    assert 100 < latency["forward_ms"] < 5000 and 100 < latency["total_ms"] < 5000
    assert batch_sizes == {1}
    assert {weight.dtype for weight in detector.parameters()} == {torch.float32}


@pytest.mark.idle
def test_cpu_is_busy_only_under_load():
    assert not all(is_device_busy(CPU) for _ in range(20))
    process_count = max(1, psutil.cpu_count() // 8)
    busy_loop_command = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    processes = [
        subprocess.Popen(busy_loop_command, stdout=subprocess.PIPE) for _ in range(process_count)
    ]
    try:
        for process in processes:
            process.stdout.readline()
        assert is_device_busy(CPU)
    finally:
        for process in processes:
            process.kill()
            process.communicate()


@pytest.mark.idle
@needs_cuda
def test_gpu_is_busy_only_while_another_process_uses_it():
    gpu, image = torch.device("cuda"), np.zeros((30, 50, 3), np.uint8)
    latency = measure_latency(
        build_seeded_detector("tiny"), image, PostprocessConfig(), gpu, "bf16"
    )
    assert 0 < latency["forward_ms"] < latency["total_ms"]
    assert not is_device_busy(gpu)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", IDLE_THEN_BUSY_SCRIPT], bufsize=0, **pipes
    ) as process:
        try:
            process.stdout.readline()
            assert not is_device_busy(gpu)  # like an idle worker that holds a CUDA context
            process.stdin.write(b"\n")
            time.sleep(1)
            assert is_device_busy(gpu)
        finally:
            process.kill()
