"""What the scripts that make the fixtures share. Run one as `python conv_fixtures.py`."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file


def randn(*shape: int) -> torch.Tensor:
    """Return normal float64 values, on a grid that every float dtype holds exactly."""
    return (torch.randn(shape, dtype=torch.float64) * 32).round().clamp(-127, 127) / 32


class Fixtures:
    """The cases of one file in testdata. Making it seeds PyTorch."""

    def __init__(self, name: str) -> None:
        torch.manual_seed(0)
        self.path = Path(__file__).parent / "testdata" / f"{name}.safetensors"
        self.settings: dict[str, Mapping[str, object]] = {}
        self.tensors: dict[str, torch.Tensor] = {}

    def add(
        self, case: str, settings: Mapping[str, object], **tensors: torch.Tensor | None
    ) -> None:
        """Record a case: settings that JSON can hold, and those of its tensors that are not None."""
        self.settings[case] = settings
        for name, tensor in tensors.items():
            if tensor is not None:
                self.tensors[f"{case}/{name}"] = (
                    narrowed(tensor.detach()).contiguous().clone()
                )

    def save(self) -> None:
        """Write the file."""
        save_file(
            self.tensors, self.path, metadata={"cases": json.dumps(self.settings)}
        )


def narrowed(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor in the smallest float type that loses nothing."""
    for dtype in (torch.bfloat16, torch.float32):
        if tensor.is_floating_point() and torch.equal(
            tensor.to(dtype).to(tensor.dtype), tensor
        ):
            return tensor.to(dtype)
    return tensor
