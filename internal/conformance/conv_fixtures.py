"""Record PyTorch's convolutions and their gradients. The settings are the fields of conv.Config."""

from typing import Any

import torch
import torch.nn.functional as F
from fixtures import Fixtures, randn

# name: (input, weight, settings)
CASES: dict[str, tuple[list[int], list[int], dict[str, Any]]] = {
    "1d": ([2, 3, 11], [4, 3, 3], {}),
    "1d_dilated": (
        [2, 4, 13],
        [6, 2, 3],
        {"Stride": [2], "Padding": [2], "Dilation": [3], "Groups": 2},
    ),
    "1d_same_even": ([1, 2, 7], [3, 2, 4], {"Same": True}),
    "2d_stem": (
        [1, 3, 12, 10],
        [8, 3, 7, 7],
        {"Stride": [2], "Padding": [3], "NoBias": True},
    ),
    "2d_fused": (
        [2, 8, 5, 4],
        [8, 8, 3, 3],
        {"Padding": [1], "ReLU": True, "Add": True},
    ),
    "2d_pointwise": ([2, 16, 3, 3], [8, 16, 1, 1], {"ReLU": True}),
    "2d_depthwise": (
        [2, 4, 6, 5],
        [8, 1, 3, 2],
        {"Stride": [2, 1], "Padding": [1, 0], "Groups": 4},
    ),
    "2d_uneven": (
        [1, 3, 6, 7],
        [5, 3, 3, 3],
        {"Stride": [2], "Padding": [0, 2], "PaddingEnd": [1, 0]},
    ),
    "2d_same_dilated": ([1, 2, 6, 5], [2, 2, 2, 3], {"Same": True, "Dilation": [3, 2]}),
    "2d_wide_padding": ([1, 2, 3, 3], [3, 2, 2, 2], {"Padding": [3, 4]}),
    "3d": ([1, 2, 4, 5, 4], [3, 2, 3, 3, 3], {"Padding": [1]}),
    "3d_mixed": (
        [2, 4, 5, 4, 6],
        [2, 2, 2, 1, 3],
        {"Stride": [2, 1, 3], "Dilation": [2, 1, 1], "Groups": 2},
    ),
    "t1d": (
        [2, 3, 5],
        [3, 4, 3],
        {"Transposed": True, "Stride": [3], "Padding": [1], "OutputPadding": [2]},
    ),
    "t1d_dilated": (
        [1, 2, 4],
        [2, 3, 2],
        {"Transposed": True, "Dilation": [3], "OutputPadding": [2]},
    ),
    "t2d_fused": (
        [2, 8, 3, 3],
        [8, 8, 2, 2],
        {"Transposed": True, "Stride": [2], "ReLU": True, "Add": True},
    ),
    "t2d_groups": (
        [1, 4, 3, 4],
        [4, 3, 3, 3],
        {
            "Transposed": True,
            "Stride": [2],
            "Padding": [1, 2],
            "OutputPadding": [1, 0],
            "Groups": 2,
        },
    ),
    "t3d": (
        [1, 3, 2, 3, 2],
        [3, 2, 3, 2, 3],
        {"Transposed": True, "Stride": [2, 1, 2], "NoBias": True},
    ),
}


def convolve(
    x: torch.Tensor,
    w: torch.Tensor,
    bias: torch.Tensor | None,
    settings: dict[str, Any],
) -> torch.Tensor:
    """Apply the settings with PyTorch's own functions."""
    args = {
        key.lower(): settings[key]
        for key in ("Stride", "Padding", "Dilation", "Groups")
        if key in settings
    }
    if "OutputPadding" in settings:
        args["output_padding"] = settings["OutputPadding"]
    if settings.get("Same"):
        args["padding"] = "same"
    if "PaddingEnd" in settings:
        pairs = list(zip(args.pop("padding"), settings["PaddingEnd"], strict=True))
        x = F.pad(x, [size for pair in reversed(pairs) for size in pair])
    name = "conv_transpose" if settings.get("Transposed") else "conv"
    y: torch.Tensor = getattr(F, f"{name}{x.dim() - 2}d")(x, w, bias, **args)
    return y


def main() -> None:
    """Write testdata/conv.safetensors."""
    fixtures = Fixtures("conv")
    for name, (x_shape, w_shape, settings) in CASES.items():
        x, w = randn(*x_shape).requires_grad_(), randn(*w_shape).requires_grad_()
        channels = convolve(x, w, None, settings).shape[1]
        bias = None if settings.get("NoBias") else randn(channels).requires_grad_()
        y = convolve(x, w, bias, settings)
        dy = randn(*y.shape)
        if settings.get("ReLU"):
            dy *= y.abs() > 0.1  # so that no rounding changes which gradients pass
        residual = randn(*y.shape) if settings.get("Add") else None
        activate = F.relu if settings.get("ReLU") else torch.clone
        torch.autograd.backward(activate(y), dy)
        fixtures.add(
            name,
            settings,
            x=x,
            weight=w,
            bias=bias,
            residual=residual,
            y=activate(y),
            y_added=None if residual is None else activate(y + residual),
            dy=dy,
            dx=x.grad,
            dweight=w.grad,
            dbias=None if bias is None else bias.grad,
        )
    fixtures.save()


if __name__ == "__main__":
    main()
