"""SSD's VGG-16, in which the first two classifier layers are convolutions."""

from typing import Annotated, Literal

from torch import Tensor, nn

from detectors.config.schema import Added
from detectors.maps import STEM, Maps
from detectors.models.backbones.vgg_checkpoints import (
    CAFFE_INPUT_STATISTICS,
    FC6,
    FC7,
    InputConvention,
    convert_vgg_checkpoint,
)
from detectors.models.layers import build_conv_block
from detectors.models.weights import read_weights, validate_tensor_names

_BLOCKS = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))
# Indices in `features`. Up to conv5_3 they equal those of torchvision and timm.
_RELU1_2, _CONV4_3, _FC7 = 3, 21, 33


class Vgg16(nn.Module):
    """SSD's VGG-16: outputs conv4_3 as c3 (stride 8) and fc7 as c5 (stride 16).

    Options:
    - `weights`: a Hugging Face repository, a local file, or null for random initialisation.
    - `rectified`: if false, the feature maps are taken before their ReLU.
    - `input`: the input convention that the weights expect. `auto` infers it from the file.
    - `rescale_fc`: scale fc6 and fc7 by 49/9 and 4, to compensate for the inputs that they lose
      when they are subsampled from an ImageNet classifier.
    """

    learnt_input: tuple[tuple[float, ...], ...] | None = None  # mean and std; None for ImageNet's

    def __init__(
        self,
        pretrained: bool,
        *,
        weights: str | None = None,
        rectified: bool = True,
        input: Annotated[InputConvention | Literal["auto"], Added("auto")] = "auto",
        rescale_fc: Annotated[bool, Added(False)] = False,
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        in_channels = 3
        for width, depth in _BLOCKS:
            if layers:
                # Every pool rounds up, as in Caffe. At 300 and 512 this affects only the third.
                layers.append(nn.MaxPool2d(2, ceil_mode=True))
            for _ in range(depth):
                layers += build_conv_block(in_channels, width, 3, norm=False)
                in_channels = width
        layers.append(nn.MaxPool2d(3, stride=1, padding=1))
        layers += build_conv_block(512, 1024, 3, dilation=6, norm=False)
        layers += build_conv_block(1024, 1024, 1, norm=False)
        if not rectified:
            layers[_CONV4_3 + 1] = nn.ReLU()  # an in-place ReLU would overwrite the c3 output
            layers.pop()
        self.features = nn.Sequential(*layers)
        offset = 1 if rectified else 0
        self.output_names = {_RELU1_2: STEM, _CONV4_3 + offset: "c3", _FC7 + offset: "c5"}
        if pretrained and weights:
            convention = None if input == "auto" else input
            state, is_caffe = convert_vgg_checkpoint(read_weights(weights), convention, rescale_fc)
            initial_state = self.state_dict()
            if f"{FC6}.weight" not in state:
                state |= {
                    name: initial_state[name]
                    for name in initial_state
                    if name.startswith((FC6, FC7))
                }
            validate_tensor_names(set(initial_state), set(state), "VGG-16")
            self.load_state_dict(state)
            self.learnt_input = CAFFE_INPUT_STATISTICS if is_caffe else None

    def forward(self, image: Tensor) -> Maps:
        """Return the stem, c3 and c5 feature maps of the normalised `image` (B, 3, H, W)."""
        maps, features = {}, image
        for index, layer in enumerate(self.features):
            features = layer(features)
            if index in self.output_names:
                maps[self.output_names[index]] = features
        return maps
