import pytest
import torch

from detectors.models.heads.predictor import Predictor
from tests.detectors.model_helpers import make_random_feature_maps


@pytest.mark.parametrize("gain", [1, 0.1])
def test_offset_and_logit_weights_have_separate_xavier_initialization(gain):
    conv = Predictor(make_random_feature_maps(c3=(64, 1))[0], [6], 80, gain).convs[0]
    for weight in conv.weight.split([6 * 4, 6 * 81]):
        assert (weight / gain).var().item() == pytest.approx(2 / (9 * (64 + len(weight))), rel=0.05)
    assert not conv.bias.any()


def test_compiled_predictor_pads_channels_and_keeps_results():
    shapes, feature_maps = make_random_feature_maps(c3=(16, 3))
    predictor, widths = Predictor(shapes, [4], 20, 1).double(), []

    def record_widths(graph, _):
        convolutions = graph.graph.find_nodes(op="call_function", target=torch.conv2d)
        widths.extend(node.meta["example_value"].shape[1] for node in convolutions)
        return graph

    def compute_outputs_and_gradients(network):
        outputs = network(feature_maps)
        loss = sum(output.square().sum() for output in outputs)
        return *outputs, *torch.autograd.grad(loss, list(predictor.parameters()))

    compiled = torch.compile(predictor, backend=record_widths, fullgraph=True)
    torch.testing.assert_close(
        compute_outputs_and_gradients(compiled), compute_outputs_and_gradients(predictor)
    )
    assert widths == [104]  # for 4 x 25
