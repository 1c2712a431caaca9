"""Runs that stop and go on under some engine: resuming.py ENGINE FOLDER. Each rank asserts.

A sample is its index and a random draw, so two runs are equal only if their augmentations are.
"""

import itertools
import logging
import multiprocessing
import os
import random
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils import data

import lazyres


class Draws(lazyres.LazyDataset):
    def __init__(self, size=24):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        with lazyres.waiting():
            pass
        return torch.tensor([index, random.randrange(2**40)])


def seeded(size=24, batch_size=2, **options):
    return lazyres.DataLoader(
        lazyres.Concurrent(Draws(size), "auto"), batch_size, seed=0, **options
    )


def rows(batches):
    return [tuple(row) for batch in batches for row in batch.tolist()]


def of_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def torchrun(folder):
    """On two ranks it stops after 3 batches of epoch 1. On three it goes on, into epoch 2."""
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))

    def train(batches):
        """The samples in the sampler's order. With unequal counts, a rank would hang here."""
        mine = []
        for batch in batches:
            model(batch.float()).sum().backward()
            mine += rows([batch])
        return list(itertools.chain(*zip(*of_all_ranks(mine), strict=True)))

    for size, drop_last in itertools.product((24, 25, 26, 13), (False, True)):
        path, options = folder / f"{size}-{drop_last}.pt", {"drop_last": drop_last}
        sampler = data.DistributedSampler(range(size), **options)
        if dist.get_world_size() == 2:
            loader = seeded(size, 2, sampler=sampler, num_workers=1)
            train(loader)
            before = train(itertools.islice(loader, 3))
            if dist.get_rank() == size % 2:  # any rank's state serves all
                torch.save((before, loader.state_dict()), path)
            continue
        loader, (before, state) = seeded(size, 3, sampler=sampler), torch.load(path)
        loader.load_state_dict(state)
        alone = seeded(size, sampler=data.DistributedSampler(range(size), 1, 0))
        alone.set_epoch(1)
        for got in (before + train(loader), train(loader)):
            assert len(got) == size + (-(size % 3) if drop_last else -size % 3)
            assert got[:size] == rows(alone)[: len(got)]
    dist.destroy_process_group()


def lightning(folder):
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    ranks = int(os.environ.get("WORLD_SIZE", 1))

    class Model(lightning.LightningModule):
        """Saves a checkpoint at every chance, each with the batches that came before it."""

        def __init__(self, make_loader):
            super().__init__()
            self.layer, self.make_loader = torch.nn.Linear(2, 1), make_loader
            self.got, self.saved = [], {}

        def train_dataloader(self):
            return self.make_loader()

        def training_step(self, batch, _):
            self.got.append((self.current_epoch, rows([batch])))
            return self.layer(batch.float()).sum()

        def validation_step(self, *_):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

        def save(self, when):
            path = folder / f"{next(names)}.ckpt"
            self.trainer.save_checkpoint(path)
            self.saved[when, self.global_step] = path

        def on_train_batch_end(self, *_):
            self.save("batch")

        def on_validation_end(self):
            self.save("validation")

        def on_train_epoch_end(self):
            self.save("epoch")

    def fit(path=None, inside=True, validate=False, loader=None, **options):
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=ranks,
            strategy="ddp" if ranks > 1 else "auto",
            max_epochs=3,
            barebones=True,
            **options,
        )
        model = Model(lambda: seeded(8 * ranks, **(loader or {"shuffle": True})))
        validation = seeded(2 * ranks) if validate else None
        trainer.fit(model, None if inside else model.make_loader(), validation, ckpt_path=path)
        return model

    names = itertools.count()
    weighted = data.WeightedRandomSampler(range(1, 8 * ranks + 1), 8 * ranks)
    for options in [
        {},  # first, so that lazyres imports its loader inside the hook
        {
            "inside": False,
            "loader": {"shuffle": True, "num_workers": 1, "persistent_workers": True},
        },
        {"limit_train_batches": 3},
        {"reload_dataloaders_every_n_epochs": 1},
        {"validate": True},
        {"inside": False, "loader": {"sampler": weighted}},
    ]:
        whole, steps = fit(**options), options.get("limit_train_batches", 4)
        samples = [row for _, batch in whole.got for row in batch]
        samples = list(itertools.chain(*of_all_ranks(samples))) if ranks > 1 else samples
        assert len(set(samples)) == 3 * steps * 2 * ranks, ("draws repeat", options)
        for (when, step), path in whole.saved.items():
            if step not in (steps, steps + 1):  # the end of epoch 0, and one batch into epoch 1
                continue
            resumed = fit(path, **options)
            assert resumed.got == whole.got[step:], (options, when, step)
            path, expected = resumed.saved["batch", steps + 2], whole.got[steps + 2 :]
            if (when, step) == ("batch", steps):
                # Lightning did not count epoch 1 as begun, so it will load no loader's state.
                counts = torch.load(path)["loops"]["fit_loop"]["epoch_progress"]["current"]
                assert counts["ready"] == counts["processed"]
                expected = whole.got[steps:]
            assert fit(path, **options).got == expected, (options, when, step, "twice")

    class NoLength:
        def __iter__(self):
            return iter(range(4))

    if ranks == 1:
        with warnings.catch_warnings(record=True) as caught:
            fit(loader={"sampler": NoLength()})
        assert any("would skip that batch" in str(warning.message) for warning in caught)


def accelerate(folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    prepared = accelerator.prepare(seeded(shuffle=True))
    assert not isinstance(prepared, lazyres.DataLoader)
    assert not hasattr(prepared, "stats")
    assert not set(rows(prepared)) & set(rows(seeded())), "the seed is gone"

    loader = seeded(sampler=data.DistributedSampler(range(24)))
    accelerator.register_for_checkpointing(loader)
    batches = iter(loader)
    next(batches)
    accelerator.save_state(folder / "state")
    accelerator.wait_for_everyone()
    rest = rows(batches)
    accelerator.load_state(folder / "state")
    assert rows(loader) == rest
    assert len(rest) == 10
    accelerator.end_training()


def transformers(folder):
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, x):
            got.extend(rows([x]))
            return {"loss": super().forward(x.float()).sum()}

    class OwnLoader(transformers.Trainer):
        def get_train_dataloader(self):
            return seeded(8, shuffle=True, collate_fn=self.data_collator)

    def train(kind, checkpoint=None):
        got.clear()
        arguments = transformers.TrainingArguments(
            folder / kind.__name__,
            per_device_train_batch_size=2,
            num_train_epochs=3,
            save_steps=1,
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
        )
        collate = lambda samples: {"x": torch.stack(samples)}  # noqa: E731
        trainer = kind(Model(2, 1), arguments, collate, lazyres.Concurrent(Draws(8)))
        trainer.train(checkpoint and str(folder / kind.__name__ / f"checkpoint-{checkpoint}"))
        return list(got)

    got = []
    assert sorted(index for index, _ in train(transformers.Trainer)) == sorted([*range(8)] * 3)
    alone = seeded(8, shuffle=True)
    whole = train(OwnLoader)
    assert whole == rows(alone) + rows(alone) + rows(alone)
    assert train(OwnLoader, 4) == whole[8:]
    # In mid-epoch it skips batches with a stock loader, which knows nothing of the seed.
    resumed = train(OwnLoader, 5)
    assert not set(resumed[:6]) & set(whole)
    assert resumed[6:] == whole[16:]


if __name__ == "__main__":
    # Workers start right after collectives here, while gloo's threads may be entering Python.
    # A child that is forked at that moment can hang inside os.fork: CPython's gh-112275.
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["torch"])
    globals()[sys.argv[1]](Path(sys.argv[2]))
    print("this rank is done")
