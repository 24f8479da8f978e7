import pytest
import torch

from detectors.engine.forward_pass import EagerPass
from detectors.models.build import build_detector
from detectors.models.detector import Batch
from detectors.models.ssd.composed_loss import build_loss
from detectors.models.ssd.loss import MultiboxLoss
from orchestrator.study.recipes import load_config
from tests.detectors.engine.test_trainer import ANCHOR_FREE


def compile_and_record_graphs(eager):
    """Return the compiled pass and the list of its graphs so far. A graph break raises."""
    graphs = []
    torch.compiler.reset()

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    return eager.compile_graph(with_loss=True, backend=record_graph, fullgraph=True), graphs


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["ssd300", "issd320-resnet50", "lrf300"])
def test_network_and_loss_compile_to_one_graph(recipe):
    with torch.device("meta"):
        detector = build_detector(load_config(recipe).model, 3, pretrained=False).to("meta")
        batch = Batch(detector.create_blank_images(2), torch.ones(2, 5, 4), torch.ones(2, 5).long())
    compiled, graphs = compile_and_record_graphs(EagerPass(detector, MultiboxLoss(), "fp32", None))
    terms, _ = compiled(batch)
    assert detector.training and all(term.requires_grad for term in terms.values())
    assert len(graphs) == 1 and list(terms) == ["class", "box"]


@pytest.mark.parametrize(
    "components",
    [
        (),
        pytest.param(ANCHOR_FREE, marks=pytest.mark.slow),
        pytest.param(("model.assigner=atss", "model.box_loss=ciou"), marks=pytest.mark.slow),
    ],
)
def test_one_graph_matches_eager_losses_for_1_to_100_objects(components):
    torch.manual_seed(0)
    config = load_config("tiny", [*components, "model.size=32", "model.backbone.depth=1"])
    detector = build_detector(config.model, 3)
    eager = EagerPass(detector, build_loss(config, detector, 3), "fp32", None)
    compiled, graphs = compile_and_record_graphs(eager)
    for object_count in range(1, 101):
        corners, labels = torch.rand(2, object_count, 2) / 2, torch.zeros(2, object_count).long()
        labels[1, object_count // 2 :] = -1
        boxes = torch.cat([corners, corners + 0.1 + torch.rand(2, object_count, 2) / 3], 2)
        batch = Batch(torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8), boxes, labels)
        torch.testing.assert_close(compiled(batch), eager(batch))
    assert len(graphs) == 1
