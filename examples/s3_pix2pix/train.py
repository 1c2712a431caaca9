"""Train a small pix2pix on image pairs in S3. Also runs under torchrun."""

from __future__ import annotations

import argparse
import contextlib
import os
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from botocore.exceptions import BotoCoreError, ClientError
from dataset import Pairs
from demo_bucket import demo_bucket
from models import PatchDiscriminator, UNet
from PIL import Image
from torch import nn
from torch.nn.functional import l1_loss, softplus
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler, Subset, default_collate
from tqdm import tqdm

import lazyres

L1_WEIGHT = 100  # as in the paper
HELD_OUT = 6


class Pix2Pix:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.unet, self.critic = UNet().to(device), PatchDiscriminator().to(device)
        self.generate, self.judge = map(self._synchronised, (self.unet, self.critic))
        self.unet_optimiser = torch.optim.Adam(
            self.unet.parameters(), 2e-3, (0.5, 0.999), fused=True
        )
        self.critic_optimiser = torch.optim.Adam(self.critic.parameters(), 2e-4, (0.5, 0.999))

    @staticmethod
    def _synchronised(model: nn.Module) -> nn.Module:
        return DistributedDataParallel(model) if dist.is_initialized() else model

    def step(self, source: torch.Tensor, target: torch.Tensor) -> float:
        source, target = source.to(self.device), target.to(self.device)
        output = self.generate(source)

        scores = self.judge(source.repeat(2, 1, 1, 1), torch.cat([target, output.detach()]))
        real, fake = scores.chunk(2)
        self.critic_optimiser.zero_grad()
        (softplus(-real).mean() + softplus(fake).mean()).backward()
        self.critic_optimiser.step()

        self.critic.requires_grad_(False)
        l1 = l1_loss(output, target)
        self.unet_optimiser.zero_grad()
        (softplus(-self.critic(source, output)).mean() + L1_WEIGHT * l1).backward()
        self.unet_optimiser.step()
        self.critic.requires_grad_(True)
        return l1.item()

    @torch.no_grad()
    def preview(self, source: torch.Tensor, target: torch.Tensor, path: Path) -> float:
        """Write rows of input, output and target. Returns the outputs' L1 distance."""
        output = self.unet.eval()(source.to(self.device)).cpu()
        self.unet.train()
        grid = torch.cat([torch.cat(list(row), dim=2) for row in (source, output, target)], dim=1)
        image = Image.fromarray(((grid + 1) * 127.5).round().byte().permute(1, 2, 0).numpy())
        path.parent.mkdir(parents=True, exist_ok=True)
        image.resize((2 * image.width, 2 * image.height), Image.Resampling.NEAREST).save(path)
        return l1_loss(output, target).item()


def save(parts: dict[str, Any], path: Path) -> None:
    """Atomically: a job that is killed meanwhile keeps its previous checkpoint."""
    with open(partial := path.with_suffix(".partial"), "wb") as file:
        torch.save({name: part.state_dict() for name, part in parts.items()}, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def train(pairs: Pairs, args: argparse.Namespace, device: torch.device) -> None:
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    held_out = min(HELD_OUT, len(pairs) // 5)
    shown = default_collate([pairs[-1 - i] for i in range(held_out or len(pairs))])
    training = Subset(pairs, range(len(pairs) - held_out))
    sampler = DistributedSampler(training, ranks, rank)
    loader = lazyres.DataLoader(
        training,
        args.batch_size,
        sampler=sampler,
        num_workers=args.workers,
        persistent_workers=args.workers > 0,
        pin_memory=device.type == "cuda",
        concurrency="auto",
        max_failures=10,
        seed=0,
    )
    model, picture = Pix2Pix(device), args.out / "pix2pix.png"
    names = "unet", "critic", "unet_optimiser", "critic_optimiser"
    parts = {"loader": loader, **{name: getattr(model, name) for name in names}}
    checkpoint = args.out / "checkpoint.pt"
    if args.resume and checkpoint.exists():
        for name, state in torch.load(checkpoint, "cpu", weights_only=True).items():
            parts[name].load_state_dict(state)
    if args.resume and rank == 0:
        print(
            f"Going on in epoch {loader.epoch + 1}" if checkpoint.exists() else "No checkpoint yet"
        )
    first = last = model.preview(*shown, picture) if rank == 0 else 0.0
    position = loader.state_dict()
    bar = tqdm(
        initial=(loader.epoch * len(sampler) + position["taken"]) * ranks + position["start"],
        total=args.epochs * len(sampler) * ranks,
        unit=" samples",
        disable=rank > 0,
        mininterval=0.1 if sys.stderr.isatty() else 5,
    )
    for epoch in range(loader.epoch, args.epochs):
        bar.set_description(f"epoch {epoch + 1}/{args.epochs}", refresh=False)
        for step, (source, target) in enumerate(loader, 1):
            l1, stats = model.step(source, target), loader.stats()
            postfix = f"L1 {l1:.3f}, waiting for data {stats.waited / stats.seconds:.0%}"
            if args.cache:
                postfix += f", {stats.cache_hits} cache hits, {stats.requests} requests"
            bar.set_postfix_str(postfix, refresh=False)
            bar.update(len(source) * ranks)
            if rank == 0 and step % args.save_every == 0:
                save(parts, checkpoint)
        if rank == 0:
            save(parts, checkpoint)
            last = model.preview(*shown, picture)
    bar.close()
    if rank == 0:
        which = "held-out" if held_out else "training"
        print(f"L1 on {which} pairs went from {first:.3f} to {last:.3f}. See {picture}")
        print(f"The last epoch: {loader.stats()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", help="s3://bucket/prefix or a folder; default: an embedded bucket"
    )
    parser.add_argument("--cache", metavar="SIZE", help="keep this much on disk, such as 20GB")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--save-every", type=int, default=100, metavar="BATCHES")
    parser.add_argument("--resume", action="store_true", help="go on from OUT/checkpoint.pt")
    args = parser.parse_args()
    if args.save_every < 1:
        parser.error("--save-every must be at least 1")

    random.seed(0)
    torch.manual_seed(0)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    elif torch.get_num_threads() > 1:
        torch.set_num_threads(torch.get_num_threads() - 1)  # leave a core to the workers
    with contextlib.ExitStack() as stack:
        if "WORLD_SIZE" in os.environ:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            stack.callback(dist.destroy_process_group)
        if not args.data:  # nothing of the embedded bucket outlives it
            scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # in use, on Windows
            os.environ["LAZYRES_CACHE_DIR"] = stack.enter_context(scratch)
        try:
            pairs = Pairs(args.data or stack.enter_context(demo_bucket()), cache=args.cache)
        except (ValueError, OSError, BotoCoreError, ClientError) as error:
            sys.exit(f"error: {error}")
        train(pairs, args, device)


if __name__ == "__main__":
    main()
