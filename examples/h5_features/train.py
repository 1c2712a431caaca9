"""Train a small classifier on region features, read from disk, from S3 or from another machine."""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path

import demo
import torch
from dataset import RegionFeatures, ServedRegionFeatures
from torch.utils.data import random_split
from tqdm import tqdm

import lazyres


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--source", choices=["local", "s3", "rpc"], default="local", help="where the features are")
    add("--features", help="your HDF5 file: a path, a URL, or with --source rpc a HOST:PORT")
    add("--index", help="your pickled dict from image id to (row, label): a path or a URL")
    add("--name", default="features", help="the dataset in the HDF5 file")
    add("--cache", metavar="SIZE", help="keep this much of the features on disk, such as 20GB")
    add("--images", type=int, default=300, help="how many to make up, without --features")
    add("--epochs", type=int, default=3)
    add("--batch-size", type=int, default=32)
    add("--workers", type=int, default=2)
    add("--start-method", choices=["fork", "spawn", "forkserver"])
    options = parser.parse_args()
    if (options.features is None) != (options.index is None):
        parser.error("--features and --index go together")
    return options


def open_dataset(options, stack):
    """The dataset. What it needs, such as a server, lasts as long as `stack`."""
    features, index = options.features, options.index
    if features is None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        os.environ["LAZYRES_CACHE_DIR"] = str(folder / "cache")  # nothing outlives the demo
        features, index = demo.make_data(folder, options.images, options.name)
        if options.source == "s3":
            features, index = stack.enter_context(demo.on_s3(features, index))
    if options.source == "rpc" and os.path.isfile(features):
        address = stack.enter_context(demo.served(features))
        # Calls have no cache. The same server also gives the file's bytes, which do.
        features = f"lazyres://{address}/{Path(features).name}" if options.cache else address
    if options.source != "rpc" or "://" in features:
        return RegionFeatures(features, index, options.name, options.cache)
    if options.cache:
        raise SystemExit(f"With --cache, name the file: --features lazyres://{features}/FILE.h5")
    return ServedRegionFeatures(features, index, options.name)


def make_loader(dataset, options, is_training):
    return lazyres.DataLoader(
        dataset,
        batch_size=options.batch_size,
        shuffle=is_training,
        num_workers=options.workers,
        multiprocessing_context=options.start_method if options.workers else None,
        persistent_workers=options.workers > 0,
        concurrency="auto",  # remote reads overlap
        max_failures=10 if is_training else 0,  # a replaced sample would falsify the accuracy
        seed=0,
    )


def pooled(features):
    """One vector an image: the mean over its regions, if it has any."""
    return features.reshape(len(features), -1, features.shape[-1]).mean(1)


@torch.no_grad()
def accuracy(model, loader):
    right = sum((model(pooled(x)).argmax(1) == labels).sum().item() for x, labels in loader)
    return right / len(loader.dataset)


def train(dataset, options):
    torch.manual_seed(0)
    if len(dataset) < 5:
        raise SystemExit(f"A fifth is held out, so {len(dataset)} images are too few.")
    training, held_out = random_split(dataset, [0.8, 0.2])
    batches = make_loader(training, options, is_training=True)
    held_out_batches = make_loader(held_out, options, is_training=False)
    width = dataset[0][0].shape[-1]
    classes = 1 + max(int(label) for _, label in dataset.index.values())
    model = torch.nn.Sequential(torch.nn.LayerNorm(width), torch.nn.Linear(width, classes))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for epoch in range(1, options.epochs + 1):
        progress = tqdm(batches, f"epoch {epoch}", unit="batch")
        for features, labels in progress:
            loss = torch.nn.functional.cross_entropy(model(pooled(features)), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            stats = batches.stats()
            postfix = f"loss={loss.item():.3f}, waited {stats.waited:.2f} s"
            if options.cache:
                postfix += f", {stats.cache_hits} cache hits, {stats.requests} requests"
            progress.set_postfix_str(postfix, refresh=False)
        print(f"epoch {epoch}: held-out accuracy {accuracy(model, held_out_batches):.1%}")


def main():
    options = parse_arguments()
    with contextlib.ExitStack() as stack:
        train(open_dataset(options, stack), options)


if __name__ == "__main__":
    main()
