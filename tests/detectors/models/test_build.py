import itertools
import subprocess
import sys

import pytest
import torch

from detectors.base.errors import InputError
from detectors.models.build import validate_detector
from tests.detectors.model_helpers import (
    assert_uses_every_parameter,
    build_seeded_detector,
    load_model_config,
    make_random_images,
)

GATE = "{type: 'tests.detectors.neck_plugins:Gate'}"
ALL_COMPONENTS = (
    "model.neck.context={type: context, width: 8}",
    "model.neck.extras={type: extras, levels: 5, widths: [16], tail: [k3p0]}",
    "model.neck.norm=l2_norm",
    "model.neck.fusion={type: fusion, links: dense}",
    "model.neck.pyramid={type: concat_top_down, width: 8}",
    "model.neck.again={type: top_down, width: 16}",
    "model.head={type: multi_path, paths: 4, width: 8}",
    "model.anchors=default_boxes",
)


def make_faulty_override(defect):
    """Return the override that adds a `Faulty` neck with `defect`."""
    return f"model.neck.own={{type: 'tests.detectors.neck_plugins:Faulty', defect: {defect}}}"


def test_issd_factors_combine_on_small_recipe():
    factors = (
        ("model.neck.pyramid=null", "model.neck.pyramid={type: top_down}"),
        ("model.neck.context=null", "model.neck.context={type: context}"),
        [f"model.head={{type: {head}}}" for head in ("plain", "single_path", "multi_path")],
    )
    model_stats = [
        validate_detector(load_model_config("small", "model.size=64", *row), 3)
        for row in itertools.product(*factors)
    ]
    assert {stats.anchors for stats in model_stats} == {6 * (64 + 16 + 4 + 1)}
    assert {stats.min_batch_norm_cells for stats in model_stats} == {1}
    assert len({stats.parameters for stats in model_stats}) == 12


@pytest.mark.parametrize("size", [16, 45, 97])
def test_issd_and_lrf_components_combine_at_any_size(size):
    assert_uses_every_parameter(
        build_seeded_detector("tiny", f"model.size={size}", *ALL_COMPONENTS)
    )


def test_network_without_batch_norm_has_no_smallest_normalised_map():
    assert validate_detector(load_model_config("ssd300"), 1).min_batch_norm_cells is None


def test_bn_momentum_applies_to_every_batch_norm():
    detector = build_seeded_detector("tiny", "model.bn_momentum=0.01", *ALL_COMPONENTS)
    assert {m.momentum for m in detector.modules() if hasattr(m, "momentum")} == {0.01}


def test_neck_slot_name_does_not_affect_weights():
    first, second = (
        build_seeded_detector("tiny", f"model.neck.{slot}=top_down") for slot in ("pyramid", "mine")
    )
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)


def test_shape_probe_leaves_weights_and_training_mode_unchanged():
    baseline, with_random_neck = (
        build_seeded_detector("tiny"),
        build_seeded_detector("tiny", make_faulty_override("none")),
    )
    torch.testing.assert_close(baseline.state_dict(), with_random_neck.state_dict(), atol=0, rtol=0)
    assert all(layer.training for layer in baseline.modules())
    assert not any(v.any() for k, v in baseline.state_dict().items() if k.endswith("tracked"))


def test_check_detector_preserves_rng_state():
    before = torch.get_rng_state()
    assert validate_detector(
        load_model_config("tiny", make_faulty_override("none")), 3
    ).anchors == 6 * (144 + 36 + 9)
    assert torch.equal(torch.get_rng_state(), before)


def test_neck_plugin_needs_no_declared_output_shapes():
    detector = build_seeded_detector("tiny", f"model.neck.gate={GATE}")
    assert detector.neck[0].gain.shape == (64, 1, 1)
    assert_uses_every_parameter(detector)


@pytest.mark.parametrize(
    ("recipe", "override", "key", "message"),
    [
        (
            "tiny",
            make_faulty_override("list"),
            "model.neck.own",
            "dict of named maps, not a list.*Faulty",
        ),
        (
            "tiny",
            make_faulty_override("flat"),
            "model.neck.own",
            r"'c5' should be.*not \(2, 64, 9\).*Faulty",
        ),
        ("tiny", make_faulty_override("nhwc"), "model.neck.own", r"c5 \(3, 3, 64\)"),
        ("tiny", make_faulty_override("one_image"), "model.neck.own", "Faulty.*invalid for input"),
        (
            "tiny",
            make_faulty_override("first_image"),
            "model.neck.own",
            r"not \(1, 64, 3, 3\).*Faulty",
        ),
        ("tiny", "model.neck.context={type: context, level: c9}", "model.neck.context", "'c9'"),
        (
            "tiny",
            "model.neck.pyramid={type: top_down, skip: 2}",
            "model.neck.pyramid",
            "two levels",
        ),
        ("tiny", "model.anchors.sizes=[9]", "model.anchors.sizes", "has 1 value.*c3, c4, c5"),
        ("tiny", "model.anchors.per_cell=[4, 4]", "model.anchors.per_cell", "has 2 values"),
        ("small", "model.neck.extras.levels=2", "model.neck.extras.levels", "at least 3"),
        ("small", "model.backbone.name=resnet81", "model.backbone.name", "did you mean 'resnet"),
        ("small", "model.backbone.name=resnet18.tv", "model.backbone.name", "resnet18.tv_in1k"),
        ("small", "model.backbone.name=resnet34", "model.backbone.weights", "not weights of"),
        ("small", "model.backbone.levels=[c5, c3]", "model.backbone.levels", "fine to coarse"),
    ],
)
def test_invalid_model_config_is_rejected_with_its_key(recipe, override, key, message):
    with pytest.raises(InputError, match=message) as error:
        validate_detector(load_model_config(recipe, override), 3)
    assert error.value.key == key


def test_bf16_outputs_are_close_to_fp32():
    detector = build_seeded_detector("tiny", *ALL_COMPONENTS).eval()
    images = make_random_images(detector)
    with torch.autocast("cpu", torch.bfloat16):
        bf16_result = torch.cat(detector(images), dim=2)
    fp32_result = torch.cat(detector(images), dim=2)
    assert bf16_result.dtype == torch.bfloat16
    assert (bf16_result - fp32_result).norm() < 0.05 * fp32_result.norm()


@pytest.mark.parametrize("size", [16, 32])
def test_bf16_gradients_are_correct_on_maps_smaller_than_kernel(size):
    extras = "model.neck.extras={type: extras, levels: 7, widths: [64], tail: [k3p0, k4p1]}"
    detector = build_seeded_detector("tiny", f"model.size={size}", *ALL_COMPONENTS, extras).eval()
    shapes = {}
    for layer in detector.modules():
        if type(layer) is torch.nn.Conv2d:
            layer.register_forward_pre_hook(lambda conv, x: shapes.update({conv: x[0].shape}))
    detector(make_random_images(detector))

    def compute_gradient(conv, features, in_bf16):
        with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
            output = conv(features)
        return torch.autograd.grad(output.float().square().sum(), conv.weight)[0]

    for conv, shape in list(shapes.items()):
        features = torch.randn(shape).to(memory_format=torch.channels_last)
        fp32_result, bf16_result = (
            compute_gradient(conv, features, False),
            compute_gradient(conv, features, True),
        )
        assert (bf16_result - fp32_result).norm() < 0.02 * fp32_result.norm(), conv


def test_detector_exports_as_one_graph_for_any_batch_size():
    detector = build_seeded_detector("tiny", *ALL_COMPONENTS).for_inference()
    batch = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(detector, (make_random_images(detector),), dynamic_shapes=batch)
    images = make_random_images(detector, 3)
    torch.testing.assert_close(program.module()(images), detector(images))


@pytest.mark.slow
def test_training_compiles_without_graph_break():
    detector = build_seeded_detector("tiny", *ALL_COMPONENTS)
    images = make_random_images(detector)
    compiled = torch.compile(detector, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(images), detector(images), atol=1e-3, rtol=1e-3)


def test_timm_is_imported_only_to_build_timm_backbones():
    script = (
        "import sys;"
        "from tests.detectors.model_helpers import build_seeded_detector, load_model_config;"
        "load_model_config('small'); build_seeded_detector('tiny').for_inference();"
        "assert not {'timm', 'torchvision', 'torch._dynamo'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "components",
    [
        ["model.neck.context=context", "model.neck.pyramid=top_down", "model.head=multi_path"],
        ["model.neck.fusion=fusion", "model.neck.pyramid=concat_top_down"],
        ["model.neck.extras={type: extras, levels: 5}", "model.neck.norm=l2_norm"],
    ],
)
def test_paper_components_accept_non_square_anchor_free_input(components):
    config = load_model_config(
        "tiny", *components, "model.size=[64, 160]", "model.anchors=anchor_free"
    )
    assert validate_detector(config, 3).anchors >= 8 * 20 + 4 * 10 + 2 * 5


def test_default_boxes_stay_square_on_non_square_input():
    config = load_model_config("tiny", "model.size=[64, 256]", "model.anchors.reference=null")
    first_anchor = validate_detector(config, 3).anchor_coverage.anchors[0]
    assert (first_anchor * first_anchor.new_tensor([256, 64] * 2)).tolist() == pytest.approx(
        [4, 4, 16, 16]
    )
