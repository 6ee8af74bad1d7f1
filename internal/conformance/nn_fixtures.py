"""Make the fixtures of package nn: its layers, its operators of several inputs, and whole networks."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from fixtures import Fixtures, randn
from torch import Tensor, nn
from torch.nn import functional as F

Unary = Callable[[Tensor], Tensor]
SHAPES = {1: (2, 3, 9), 2: (2, 8, 5, 6), 3: (1, 2, 4, 5, 6)}


def record(
    out: Fixtures, case: str, kind: str, f: Unary, x: Tensor, **settings: object
) -> None:
    """Add a layer's output and gradients. A module gets random parameters first."""
    parameters = dict(f.double().named_parameters()) if isinstance(f, nn.Module) else {}
    for p in parameters.values():
        p.data = randn(*p.shape)
    y = f(x.requires_grad_(x.is_floating_point()))
    dy = randn(*y.shape)
    y.backward(dy)
    grads = {f"d{name}": p.grad for name, p in parameters.items()}
    out.add(
        f"{kind} {case}".strip(),
        {"Kind": kind, **settings},
        x=x,
        y=y,
        dy=dy,
        dx=x.grad,
        **parameters,
        **grads,
    )


def activations(out: Fixtures) -> None:
    """Add each activation, with inputs that include its corners."""
    plain = ("relu", "relu6", "sigmoid", "tanh", "gelu", "silu", "hardswish")
    cases: list[tuple[str, Unary, float]] = [
        (name, getattr(F, name), 0) for name in plain
    ]
    cases += [
        ("leaky_relu", partial(F.leaky_relu, negative_slope=s), s)
        for s in (0.125, -0.5)
    ]
    cases += [
        ("hardsigmoid", lambda x: F.relu6(x + 3) / 6, 0)
    ]  # F.hardsigmoid's gradient rounds 1/6 to float32
    cases += [("scale", lambda x: x * -1.5, -1.5)]
    for kind, f, factor in cases:
        x = randn(2, 3, 4, 5) * 2
        x.view(-1)[:5] = torch.tensor([0, -3, 3, 6, 7])
        record(out, str(factor or ""), kind, f, x, Factor=factor)


def pools(out: Fixtures) -> None:
    """Add pooling in each dimension."""
    for n, shape in SHAPES.items():
        windows: dict[str, dict[str, Any]] = {
            "default": {"Kernel": [2]},
            "overlapping": {"Kernel": [3], "Stride": [2], "Padding": [1]},
            "ceil": {
                "Kernel": [2, 3, 3][-n:],
                "Stride": [3, 2, 2][-n:],
                "Padding": [1, 1, 0][-n:],
                "CeilMode": True,
            },
            "ceil dropped": {
                "Kernel": [2],
                "Stride": [3],
                "Padding": [1],
                "CeilMode": True,
            },
            "dilated": {"Kernel": [2], "Stride": [1], "Dilation": [2], "Padding": [1]},
            "excluded": {
                "Kernel": [3],
                "Stride": [2],
                "Padding": [1],
                "CeilMode": True,
                "ExcludePadding": True,
            },
        }
        for case, w in windows.items():
            lists = {
                key: value * (n // len(value))
                for key, value in w.items()
                if isinstance(value, list)
            }
            common = (
                lists["Kernel"],
                lists.get("Stride", lists["Kernel"]),
                lists.get("Padding", 0),
            )
            ceil = w.get("CeilMode", False)
            if case != "excluded":
                f = getattr(nn, f"MaxPool{n}d")(
                    *common, lists.get("Dilation", 1), ceil_mode=ceil
                )
                record(out, f"{n}d {case}", "max_pool", f, randn(*shape), Window=w)
            if case != "dilated":
                f = getattr(nn, f"AvgPool{n}d")(*common, ceil, case != "excluded")
                record(out, f"{n}d {case}", "avg_pool", f, randn(*shape), Window=w)
        for kind in ("Max", "Avg"):
            adaptive, size = getattr(nn, f"Adaptive{kind}Pool{n}d"), [3, 7, 4][-n:]
            name = f"{kind.lower()}_pool"
            record(
                out,
                f"{n}d adaptive",
                name,
                adaptive(size),
                randn(*shape),
                Window={"Output": size},
            )
            record(out, f"{n}d", f"global_{name}", adaptive(1), randn(*shape))


def resamplings(out: Fixtures) -> None:
    """Add upsampling and padding in each dimension."""
    for n, shape in {1: (2, 3, 5), 2: (1, 8, 3, 4), 3: (1, 2, 3, 3, 4)}.items():
        size, linear = [5, 2, 7][-n:], ("linear", "bilinear", "trilinear")[n - 1]
        resizes: dict[str, tuple[nn.Module, dict[str, object]]] = {
            "nearest": (nn.Upsample(size), {"Size": size}),
            "doubled": (nn.Upsample(scale_factor=2), {"Factor": [2]}),
            "linear": (nn.Upsample(size, mode=linear), {"Size": size, "Linear": True}),
            "aligned": (
                nn.Upsample(None, 2, linear, True),
                {"Factor": [2], "Linear": True, "AlignCorners": True},
            ),
        }
        for case, (module, resize) in resizes.items():
            record(
                out, f"{n}d {case}", "upsample", module, randn(*shape), Resize=resize
            )
        for number, mode in enumerate(("constant", "reflect", "replicate", "circular")):
            before, after, value = [1, 0, 2][-n:], [0, 2, 1][-n:], 0.0
            if mode == "constant":
                after, value = [-1, 2, -2][-n:], 1.5
            amounts = [
                a for both in zip(before[::-1], after[::-1], strict=True) for a in both
            ]
            padding = {"Before": before, "After": after, "Mode": number, "Value": value}
            f = partial(F.pad, pad=amounts, mode=mode, value=value)
            record(out, f"{n}d {mode}", "pad", f, randn(*shape), Padding=padding)


def others(out: Fixtures) -> None:
    """Add reductions and the layers with parameters."""
    for axes in ([], [1], [0, -1], [2, 3]):
        for kind in ("sum", "mean"):
            record(
                out,
                str(axes),
                kind,
                partial(getattr(torch, kind), dim=axes or None),
                randn(2, 3, 4, 5),
                Axes=axes,
            )
    for axis in (0, 1, -1):
        for kind in ("softmax", "log_softmax"):
            record(
                out,
                str(axis),
                kind,
                partial(getattr(F, kind), dim=axis),
                randn(2, 5, 3, 4),
                Axes=[axis],
            )
    for shape in ((2, 3, 4, 5), (2, 3, 1, 1), (2, 7)):
        record(out, str(shape), "flatten", nn.Flatten(), randn(*shape))
    for leading, bias in (
        ((), True),
        ((5,), True),
        ((5,), False),
        ((2, 3, 4), True),
        ((0,), True),
    ):
        record(
            out,
            f"{leading} {bias}",
            "linear",
            nn.Linear(7, 6, bias),
            randn(*leading, 7),
            Sizes=[7, 6],
            On=bias,
        )
    for space in ((), (5,), (3, 4), (2, 3, 2)):
        for on in (True, False):
            case, dims = f"{space} {on}", (2, 8, *space)
            record(
                out,
                case,
                "group_norm",
                nn.GroupNorm(2, 8, 1e-3, on),
                randn(*dims),
                Sizes=[2, 8],
                On=on,
            )
            if space:
                module = getattr(nn, f"InstanceNorm{len(space)}d")(8, 1e-3, affine=on)
                record(
                    out, case, "instance_norm", module, randn(*dims), Sizes=[8], On=on
                )
    for on in (True, False):
        table = nn.Embedding(6, 5, padding_idx=-2 if on else None)
        record(
            out,
            str(on),
            "embedding",
            table,
            torch.randint(6, (2, 3, 4)),
            Sizes=[6, 5],
            On=on,
        )


def functions() -> None:
    """Write the operators of several inputs, and the losses."""
    out = Fixtures("nn_functions")
    full = (2, 3, 4, 5)
    pairs = (
        (full, full),
        (full, (2, 3, 1, 1)),
        ((5,), full),
        ((2, 1, 4, 1), (3, 1, 5)),
        (full, ()),
    )
    for kind in ("add", "sub", "mul", "div", "concat"):
        for i, (left, right) in enumerate(
            pairs if kind != "concat" else ((full, (2, 2, 4, 5)), (full, (2, 3, 4, 1)))
        ):
            a, b, axis = randn(*left).requires_grad_(), randn(*right), (1, -1)[i % 2]
            b = torch.where(b.abs() < 0.5, 0.75, b).requires_grad_()
            y = (
                torch.cat((a, b), axis)
                if kind == "concat"
                else getattr(torch, kind)(a, b)
            )
            dy = randn(*y.shape)
            y.backward(dy)
            out.add(
                f"{kind} {i}",
                {"Kind": kind, "Axis": axis},
                a=a,
                b=b,
                y=y,
                dy=dy,
                da=a.grad,
                db=b.grad,
            )
    for axis in (0, 1, -1):
        a = randn(*full).round()
        out.add(
            f"argmax {axis}", {"Kind": "argmax", "Axis": axis}, a=a, y=a.argmax(axis)
        )
    for i, shape in enumerate(((6, 5), (6, 5), full, full)):
        summed, extras = i in (1, 2), i % 2 == 1
        reduction = "sum" if summed else "mean"
        labels = torch.randint(shape[1], (shape[0], *shape[2:]))
        labels.view(-1)[1] = 2 if extras else -100
        weights = randn(shape[1]).abs() if extras else None
        positive = randn(shape[-1]).abs() if extras else None
        entropy = nn.CrossEntropyLoss(
            weights, ignore_index=2 if extras else -100, label_smoothing=0.1 * extras
        )
        losses: dict[str, tuple[Any, Tensor, Tensor | None]] = {
            "cross_entropy": (entropy, labels, weights),
            "bce_with_logits": (
                nn.BCEWithLogitsLoss(pos_weight=positive),
                randn(*shape).abs() / 4,
                positive,
            ),
            "mse": (nn.MSELoss(), randn(*shape), None),
        }
        for kind, (module, target, weight) in losses.items():
            a, module.reduction = (randn(*shape) * 4).requires_grad_(), reduction
            y = module(a, target)
            y.backward()
            out.add(
                f"{kind} {i}",
                {"Kind": kind, "Summed": summed},
                a=a,
                b=target,
                weight=weight,
                y=y,
                da=a.grad,
            )
    out.save()


class Block(nn.Module):
    """A ResNet block, with torchvision's keys."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, 4, 1, bias=False), nn.BatchNorm2d(4)
        self.conv2, self.bn2 = (
            nn.Conv2d(4, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.downsample: nn.Module = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False),
                nn.BatchNorm2d(outputs),
            )

    def forward(self, x: Tensor) -> Tensor:
        """Run the block."""
        return F.relu(
            self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x)
        )


class Skip(nn.Module):
    """Layers whose input is added to their output, as in MobileNet's inverted residual."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.conv = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        """Run the block."""
        y: Tensor = x + self.conv(x)
        return y


def network() -> None:
    """Write a network with every kind of step, in inference and in training."""
    out = Fixtures("nn_network")
    layers: dict[str, nn.Module] = {
        "conv1": nn.Conv2d(3, 4, 3, padding=1, bias=False),
        "bn1": nn.BatchNorm2d(4),
        "relu": nn.ReLU(),
        "pool": nn.MaxPool2d(3, 2, 1),
        "layer1": nn.Sequential(Block(4, 8, 2), Block(8, 8, 1)),
        "layer2": nn.Sequential(
            Skip(
                nn.Conv2d(8, 8, 3, padding=1, groups=8),
                nn.Hardswish(),
                nn.Conv2d(8, 8, 1, bias=False),
                nn.BatchNorm2d(8),
            ),
            Skip(nn.GroupNorm(2, 8), nn.ReLU6(), nn.Conv2d(8, 8, 1)),
            nn.ReLU(),
        ),
        "flatten": nn.Flatten(),
        "fc": nn.Linear(72, 5),
    }
    model = nn.Sequential(OrderedDict(layers)).double()
    for key, value in model.state_dict().items():
        if value.is_floating_point():
            value.copy_(
                randn(*value.shape).abs().clamp(0.5, 2)
                if key.endswith("_var")
                else randn(*value.shape) / 2
            )
    tensors: dict[str, Tensor | None] = {
        f"before/{key}": value.clone() for key, value in model.state_dict().items()
    }
    x, dy = randn(4, 3, 11, 12).requires_grad_(), randn(4, 5)
    inferred, y = model.eval()(x), model.train()(x)
    y.backward(dy)
    tensors |= {f"after/{key}": value for key, value in model.named_buffers()}
    tensors |= {f"grad/{key}": p.grad for key, p in model.named_parameters()}
    out.add(
        "net",
        {"Keys": list(model.state_dict())},
        x=x,
        dy=dy,
        inferred=inferred,
        y=y,
        dx=x.grad,
        **tensors,
    )
    out.save()


def main() -> None:
    """Write the three files."""
    out = Fixtures("nn_layers")
    for group in (activations, pools, resamplings, others):
        group(out)
    out.save()
    functions()
    network()


if __name__ == "__main__":
    main()
