"""A 3-D U-Net. `python unet.py` prints PyTorch's peak GPU memory for the inference that TestLargeUNetMemory runs."""

import torch
from torch import nn


def block(inputs: int, outputs: int) -> nn.Sequential:
    """Return two convolutions, each with a norm and an activation."""
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, 3, padding=1, bias=False),
        nn.InstanceNorm3d(outputs, affine=True),
        nn.LeakyReLU(0.01, inplace=True),
        nn.Conv3d(outputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm3d(outputs),
        nn.ReLU(inplace=True),
    )


class Level(nn.Module):
    """One resolution, with all the coarser ones inside."""

    def __init__(self, inputs: int, width: int, *inner: nn.Module) -> None:
        super().__init__()
        self.encode = block(inputs, width)
        self.inner = nn.Sequential(nn.MaxPool3d(2), *inner)
        self.decode = block(2 * width, width)

    def join(self, skip: torch.Tensor) -> torch.Tensor:
        """Return skip beside the inner levels' result, which is padded where a size is odd."""
        return torch.cat([skip, nn.functional.pad(self.inner(skip), [n for size in skip.shape[:1:-1] for n in (0, size % 2)])], 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Hold no tensor for longer than it is needed."""
        return self.decode(self.join(self.encode(x)))


def unet(width: int, classes: int) -> nn.Sequential:
    """Return three levels, which go up once by interpolation and once by a transposed convolution."""
    middle = Level(width, 2 * width, block(2 * width, 2 * width), nn.Upsample(scale_factor=2, mode="trilinear"))
    return nn.Sequential(Level(1, width, middle, nn.ConvTranspose3d(2 * width, width, 2, stride=2)), nn.Conv3d(width, classes, 1))


def main() -> None:
    """Measure the second call, in each layout."""
    for name, layout in {"channels_first": torch.contiguous_format, "channels_last": torch.channels_last_3d}.items():
        model = unet(16, 3).eval().to("cuda", memory_format=layout)  # type: ignore[call-overload, unused-ignore]
        x = torch.randn(1, 1, 181, 217, 181, device="cuda").to(memory_format=layout)
        with torch.inference_mode():
            model(x)
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            model(x)
        allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        print(f"{name}: max_memory_allocated {allocated}, max_memory_reserved {reserved} bytes")


if __name__ == "__main__":
    main()
