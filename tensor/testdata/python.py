"""Writes python.safetensors with the reference implementation of the format."""

from pathlib import Path

import torch
from safetensors.torch import save_file


def main() -> None:
    values = torch.arange(6).reshape(2, 3)
    names = ["float32", "float16", "bfloat16", "float64", "uint8", "int32", "int64"]
    tensors = {name: values.to(getattr(torch, name)) for name in names}
    tensors["bool"] = values > 2
    tensors["scalar"] = torch.tensor(-1.5)
    tensors["empty"] = torch.zeros(0, 4)
    save_file(tensors, Path(__file__).with_suffix(".safetensors"), {"format": "pt"})


if __name__ == "__main__":
    main()
