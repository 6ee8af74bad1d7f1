"""Record PyTorch's batch norm layers: two steps of training with the second's gradients, then inference."""

from typing import Any

import torch
from fixtures import Fixtures, randn

CASES: dict[str, tuple[list[int], dict[str, Any]]] = {
    "rows": ([7, 5], {}),
    "1d": ([3, 4, 6], {"Eps": 0.01, "Momentum": 0.3}),
    "2d": ([2, 3, 4, 5], {}),
    "2d_relu": ([2, 8, 3, 3], {"ReLU": True}),
    "2d_add_relu": ([2, 8, 3, 3], {"ReLU": True, "Add": True}),
    "2d_add": ([2, 3, 3, 2], {"Add": True}),
    "2d_frozen": ([2, 3, 3, 4], {"Frozen": True, "ReLU": True}),
    "2d_no_affine": ([2, 3, 3, 4], {"NoAffine": True}),
    "2d_no_stats": ([2, 3, 3, 4], {"NoStats": True}),
    "2d_no_momentum": ([2, 2, 3, 2], {"Momentum": 0.0}),
    "3d_cumulative": ([2, 2, 3, 2, 4], {"Cumulative": True}),
}


def record(
    fixtures: Fixtures, name: str, shape: list[int], settings: dict[str, Any]
) -> None:
    """Add one case."""
    kind = [
        torch.nn.BatchNorm1d,
        torch.nn.BatchNorm1d,
        torch.nn.BatchNorm2d,
        torch.nn.BatchNorm3d,
    ][len(shape) - 2]
    layer = kind(
        shape[1],
        eps=settings.get("Eps", 1e-5),
        momentum=None if settings.get("Cumulative") else settings.get("Momentum", 0.1),
        affine=not settings.get("NoAffine"),
        track_running_stats=not settings.get("NoStats"),
        dtype=torch.float64,
    )
    before = {
        key: randn(shape[1])
        for key in layer.state_dict()
        if key != "num_batches_tracked"
    }
    if "running_var" in before:
        before["running_var"] = before["running_var"].abs() + 0.5
    layer.load_state_dict(before, strict=False)
    layer.train(not settings.get("Frozen"))

    first, x, dy = randn(*shape), randn(*shape).requires_grad_(), randn(*shape)
    residual = randn(*shape).requires_grad_() if settings.get("Add") else None
    activate = torch.relu if settings.get("ReLU") else torch.clone
    added = 0 if residual is None else residual
    layer(first)
    total = layer(x) + added
    if settings.get("ReLU"):
        dy *= total.abs() > 0.1  # so that no rounding changes which gradients pass
    torch.autograd.backward(activate(total), dy)
    fixtures.add(
        name,
        settings,
        first=first,
        x=x,
        residual=residual,
        y=activate(total),
        dy=dy,
        dx=x.grad,
        dresidual=None if residual is None else residual.grad,
        y_inference=activate(layer.eval()(x) + added),
        **before,
        **{f"d{key}": value.grad for key, value in layer.named_parameters()},
        **{f"{key}_after": value for key, value in layer.named_buffers()},
    )


def main() -> None:
    """Write testdata/batchnorm.safetensors."""
    fixtures = Fixtures("batchnorm")
    for name, (shape, settings) in CASES.items():
        record(fixtures, name, shape, settings)
    fixtures.save()


if __name__ == "__main__":
    main()
