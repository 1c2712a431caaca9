"""Train a classifier with torchvision's own ImageFolder on a mounted bucket, zip or tar."""

from __future__ import annotations

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any

import torch
from shapes import served_shapes
from torch import nn
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import lazyres


def make_loaders(root: str, args: argparse.Namespace) -> list[lazyres.DataLoader]:
    """The part to copy. `ImageFolder` and the transforms are as for a local folder."""
    size, to_tensor = (args.size, args.size), [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    augment = [v2.RandomResizedCrop(size, (0.8, 1), (0.95, 1.05)), v2.RandomHorizontalFlip()]
    training = ImageFolder(f"{root}/train", v2.Compose(augment + to_tensor))
    held_out = ImageFolder(f"{root}/val", v2.Compose([v2.Resize(size), *to_tensor]))
    options = {
        "batch_size": args.batch_size,
        "num_workers": args.workers,
        "persistent_workers": args.workers > 0,
        "concurrency": "auto",
        "seed": args.seed,
    }
    return [
        lazyres.DataLoader(training, shuffle=True, max_failures=10, **options),
        lazyres.DataLoader(held_out, **options),  # a replaced image would falsify the accuracy
    ]


def make_model(classes: int) -> nn.Module:
    layers = []
    for inputs, outputs in [(3, 16), (16, 32), (32, 64)]:
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
        layers += [nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


@torch.no_grad()
def accuracy(model: nn.Module, loader: lazyres.DataLoader, device: str) -> float:
    model.eval()
    right = sum((model(x.to(device)).argmax(1).cpu() == y).sum().item() for x, y in loader)
    model.train()
    return right / len(loader.dataset)


def save(parts: dict[str, Any], path: Path) -> None:
    """A job that is killed meanwhile keeps its previous checkpoint."""
    torch.save({name: part.state_dict() for name, part in parts.items()}, f"{path}.partial")
    Path(f"{path}.partial").replace(path)


def train(training: lazyres.DataLoader, held_out: lazyres.DataLoader, args: Any) -> None:
    torch.manual_seed(args.seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = make_model(len(training.dataset.classes)).to(device)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, args.epochs * len(training))
    parts = {"loader": training, "model": model, "optimiser": optimiser, "schedule": schedule}
    args.out.mkdir(parents=True, exist_ok=True)
    checkpoint = args.out / "checkpoint.pt"
    if args.resume and checkpoint.exists():
        for name, state in torch.load(checkpoint, "cpu", weights_only=True).items():
            parts[name].load_state_dict(state)
        print(f"Going on after {schedule.last_epoch} batches", flush=True)
    for epoch in range(training.epoch, args.epochs):
        for images, labels in training:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
            optimiser.step()
            schedule.step()
            if schedule.last_epoch % args.save_every == 0:
                save(parts, checkpoint)
        save(parts, checkpoint)
        stats, right = training.stats(), accuracy(model, held_out, device)
        print(
            f"Epoch {epoch + 1}/{args.epochs}: {right:.0%} of val right, "
            f"{stats.requests} requests, {stats.cache_hits} cache hits",
            flush=True,
        )
    print(f"The last epoch: {training.stats()}")


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", help="a folder or archive with train/ and val/; default: drawn shapes"
    )
    parser.add_argument("--cache", metavar="SIZE", help="keep this much on disk, such as 20GB")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=positive, default=10)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batch-size", type=positive, default=32)
    parser.add_argument("--size", type=positive, default=32, metavar="PIXELS")
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--save-every", type=positive, default=100, metavar="BATCHES")
    parser.add_argument("--resume", action="store_true", help="go on from OUT/checkpoint.pt")
    args = parser.parse_args()
    torch.set_num_threads(max(torch.get_num_threads() - args.workers, 1))
    with contextlib.nullcontext(args.data) if args.data else served_shapes() as url:
        try:
            root = lazyres.mount(url, cache=args.cache, archives=True)
            loaders = make_loaders(root, args)
        except (OSError, ValueError) as error:
            sys.exit(f"error: {error}")
        train(*loaders, args)


if __name__ == "__main__":
    main()
