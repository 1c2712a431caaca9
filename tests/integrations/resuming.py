"""Runs that stop and go on under some engines: resuming.py FOLDER ENGINE... Each rank asserts.

A sample is its index and a random draw, so two runs are equal only if their augmentations are.
"""

import functools
import itertools
import logging
import multiprocessing
import os
import random
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils import data

import lazyres

RANK = int(os.environ.get("RANK", 0))
RANKS = int(os.environ.get("WORLD_SIZE", 1))

# For killed.py. STEPS is each rank's in an epoch, so the checkpoint and the kill are in epoch 1.
EPOCHS, STEPS, BATCH_SIZE = 3, 6, 2
SAVED_AT, KILLED_AT = 8, 11


class Draws(lazyres.LazyDataset):
    def __init__(self, size=24):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        with lazyres.waiting():
            pass
        return torch.tensor([index, random.randrange(2**40)])


class Damaged(Draws):
    def __getitem__(self, index):
        if index == 3:
            raise OSError("image file is truncated")
        return super().__getitem__(index)


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(torch.arange(16).reshape(8, 2))


class NoLength:
    def __iter__(self):
        return iter(torch.randperm(8 * RANKS).tolist()[RANK::RANKS])


class OwnBatches(data.BatchSampler):
    pass


def seeded(size=24, batch_size=2, seed=0, **options):
    return lazyres.DataLoader(Draws(size), batch_size, concurrency="auto", seed=seed, **options)


def rows(batches):
    return [tuple(row) for batch in batches for row in batch.tolist()]


def of_all_ranks(value):
    if RANKS == 1:
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_each_once(samples, size):
    indices = [index for share in of_all_ranks(samples) for index, _ in share]
    assert sorted(indices) == list(range(size))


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
    ranks = RANKS

    class Model(lightning.LightningModule):
        """Saves a checkpoint at every chance, each with the batches that came before it."""

        def __init__(self, make_loader, estimate):
            super().__init__()
            self.estimate = estimate
            self.layer, self.make_loader = torch.nn.Linear(2, 1), make_loader
            self.got, self.saved = [], {}

        def train_dataloader(self):
            return self.make_loader()

        def training_step(self, batch, _):
            self.save("step")  # as after an exception, or a signal from SLURM
            if isinstance(batch, list):  # from several loaders
                batch = batch[0]
            self.got.append((self.current_epoch, rows([batch])))
            return self.layer(batch.float()).sum()

        def validation_step(self, *_):
            pass

        def configure_optimizers(self):
            assert not self.estimate or self.trainer.estimated_stepping_batches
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

    def fit(path=None, make=None, inside=True, validate=False, estimate=False, **options):
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=ranks,
            strategy="ddp" if ranks > 1 else "auto",
            barebones=True,
            **{"max_epochs": 3, **options},
        )
        model = Model(make or (lambda: seeded(8 * ranks, shuffle=True)), estimate)
        validation = seeded(2 * ranks) if validate else None
        trainer.fit(model, None if inside else model.make_loader(), validation, ckpt_path=path)
        return model

    def samples_of(batches):
        return [row for _, batch in batches for row in batch]

    def with_options():
        made.append(lazyres.DataLoader(Damaged(8), concurrency=3, max_failures=1, max_bytes=999))
        return made[-1]

    names, made = itertools.count(), []
    for inside in (True, False):  # first inside, so that lazyres imports its loader in the hook
        used = fit(make=with_options, inside=inside, max_epochs=1).trainer.train_dataloader
        assert (used.concurrency, used.max_failures, used.max_bytes) == (3, 1, 999)
        assert made[-1].stats().samples == 8 // ranks
        assert sum(of_all_ranks(len(made[-1].stats().failures))) == 1

    weighted = data.WeightedRandomSampler(range(1, 8 * ranks + 1), 8 * ranks)
    persistent = {"shuffle": True, "num_workers": 1, "persistent_workers": True}
    no_length = {
        "make": lambda: seeded(8 * ranks, sampler=NoLength()),
        "use_distributed_sampler": False,
    }
    for options in [
        {},
        {"estimate": True},
        {"inside": False, "make": lambda: seeded(8 * ranks, **persistent)},
        {"limit_train_batches": 3},
        {"reload_dataloaders_every_n_epochs": 1},
        {"validate": True},
        {"inside": False, "make": lambda: seeded(8 * ranks, sampler=weighted)},
        {**no_length, "validate": True},
        {**no_length, "estimate": True},
    ]:
        whole, steps = fit(**options), options.get("limit_train_batches", 4)
        samples = list(itertools.chain(*of_all_ranks(samples_of(whole.got))))
        assert len(set(samples)) == 3 * steps * 2 * ranks, ("draws repeat", options)
        if steps == 4 and whole.make_loader().sampler is not weighted:
            assert_each_once(samples_of(whole.got[4:8]), 8 * ranks)
        for (when, step), path in whole.saved.items():
            batches_begun = step + 1 if when == "step" else step
            if batches_begun not in (steps, steps + 1):  # epoch 0's last batch, or epoch 1's first
                continue
            resumed = fit(path, **options)
            assert resumed.got == whole.got[step:], (options, when, step)
            again = fit(resumed.saved["batch", steps + 2], **options)
            assert again.got == whole.got[steps + 2 :], (options, when, step, "twice")

    def looked_at():
        loader = seeded(8 * ranks, seed=1, shuffle=True)
        next(iter(loader))
        return loader

    whole = fit(make=looked_at)
    for step in (4, 5):
        assert fit(whole.saved["batch", step], looked_at).got == whole.got[step:]

    first = fit(max_epochs=1)
    other = fit(make=lambda: seeded(8 * ranks, seed=1, shuffle=True), max_epochs=1)
    orders = [[index for index, _ in samples_of(run.got)] for run in (first, other)]
    assert orders[0] != orders[1], "the seed decides the order"
    for batch_size in (1, 4):
        make = functools.partial(seeded, 8 * ranks, batch_size, shuffle=True)
        resumed = fit(first.saved["batch", 2], make, validate=True, max_epochs=1)
        assert samples_of(resumed.got) == samples_of(first.got[2:]), batch_size
        assert ("validation", resumed.global_step) in resumed.saved

    def plain(batch_size):
        return seeded(8 * ranks, batch_size, shuffle=True)

    def with_batch_sampler(batch_size):
        sampler = data.DistributedSampler(range(8 * ranks), ranks, RANK)
        return seeded(8 * ranks, 1, batch_sampler=OwnBatches(sampler, batch_size, False))

    def beside_a_shorter(batch_size):
        return [plain(batch_size), seeded(2 * ranks)]

    # After 2 batches of 2, an epoch of batches of 4 seems to be over.
    halfway = {"validate": True, "val_check_interval": 0.5}
    for make, when, options in [
        (plain, "validation", halfway),
        (plain, "validation", {**halfway, "estimate": True}),
        (plain, "batch", {"limit_train_batches": 0.75}),
        (with_batch_sampler, "validation", {**halfway, "use_distributed_sampler": False}),
        (beside_a_shorter, "batch", {}),
    ]:
        if make is with_batch_sampler and ranks > 1:
            continue  # the loader refuses this change
        first = fit(make=functools.partial(make, 2), max_epochs=1, **options)
        for batch_size in (1,) if "limit_train_batches" in options else (1, 4):
            changed = functools.partial(make, batch_size)
            resumed = fit(first.saved[when, 2], changed, max_epochs=1, **options)
            assert samples_of(resumed.got) == samples_of(first.got[2:]), (make, options, batch_size)


def fabric(folder):
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu", devices=RANKS, strategy="ddp" if RANKS > 1 else "auto")
    fabric.launch()

    def train(make, steps=None, resume=False):
        loader = make()
        state = {"loader": fabric.setup_dataloaders(loader)}
        if resume:
            fabric.load(folder / "fabric.ckpt", state)
            next(iter(state["loader"]))
        epochs = (state["loader"] for _ in range(loader.epoch, 4))
        batches = itertools.chain.from_iterable(epochs)
        got = rows(itertools.islice(batches, steps))
        fabric.save(folder / "fabric.ckpt", state)
        assert loader.stats().samples
        return got

    for make in [
        lambda: seeded(8 * RANKS, shuffle=True),
        lambda: seeded(8 * RANKS, sampler=data.DistributedSampler(range(8 * RANKS), RANKS, RANK)),
    ]:
        whole = train(make)
        assert_each_once(whole[16:24], 8 * RANKS)
        assert [index for index, _ in whole[:8]] != [index for index, _ in whole[8:16]]
        for steps in (9, 11):
            assert train(make, steps) + train(make, resume=True) == whole


def accelerate(folder):
    from accelerate import Accelerator, DataLoaderConfiguration

    def start(loader, **settings):
        configuration = DataLoaderConfiguration(**settings)
        accelerator = Accelerator(cpu=True, dataloader_config=configuration)
        return accelerator, accelerator.prepare(loader)

    def save(accelerator):
        accelerator.save_state(folder / "state")
        accelerator.wait_for_everyone()

    def divided():
        return seeded(16, sampler=data.DistributedSampler(range(16), RANKS, RANK))

    batches_of_three = data.BatchSampler(data.RandomSampler(range(24)), 3, False)
    for make, size, settings in [
        (lambda: seeded(16, shuffle=True), 16, {}),
        (lambda: seeded(17, shuffle=True), 17, {"use_seedable_sampler": True}),
        (lambda: seeded(16, shuffle=True), 16, {"use_stateful_dataloader": True}),
        (lambda: seeded(13, 4, shuffle=True), 13, {"split_batches": True}),
        (lambda: seeded(16, shuffle=True, num_workers=1, persistent_workers=True), 16, {}),
        (lambda: seeded(24, 1, batch_sampler=batches_of_three), 24, {}),
        (divided, 16, {}),
    ]:
        _, prepared = start(make(), **settings)
        whole = [[rows([batch]) for batch in prepared] for _ in range(3)]
        assert [len(batches) for batches in whole] == [len(prepared)] * 3
        samples = [row for batch in whole[1] for row in batch]
        assert len({*itertools.chain(*of_all_ranks(samples))}) == size
        if size % 2 == 0:
            assert_each_once(samples, size)

        for steps, skips in [(1, False), (2, True), (len(prepared) - 1, False)]:
            accelerator, prepared = start(make(), **settings)
            prepared.set_epoch(1)
            assert [rows([b]) for b in itertools.islice(prepared, steps)] == whole[1][:steps]
            save(accelerator)
            accelerator, prepared = start(make(), **settings)
            accelerator.load_state(folder / "state")
            next(iter(prepared))
            rest = accelerator.skip_first_batches(prepared, steps) if skips else prepared
            assert [rows([batch]) for batch in rest] == whole[1][steps:], (size, settings, steps)
            assert [rows([batch]) for batch in prepared] == whole[2]
            accelerator.wait_for_everyone()

    alone = seeded(16, sampler=data.DistributedSampler(range(16), 1, 0, shuffle=False))
    for settings in ({}, {"dispatch_batches": True}):
        shares = of_all_ranks(rows(start(seeded(16), **settings)[1]))
        alone.set_epoch(0)
        assert sorted(itertools.chain(*shares)) == rows(alone), "the draws are the seed's"

    for settings in ({}, {"use_stateful_dataloader": True}):
        loader = lazyres.DataLoader(Damaged(8), 2, max_failures=1)
        assert len(rows(start(loader, **settings)[1])) == 8 // RANKS
        assert settings or loader.stats().samples == 8 // RANKS

    for settings in ({}, {"dispatch_batches": False}):
        accelerator, prepared = start(lazyres.DataLoader(Stream(), 2, seed=0), **settings)
        whole = rows(prepared)
        assert sorted(itertools.chain(*of_all_ranks(whole))) == rows([torch.stack([*Stream()])])
        assert rows(accelerator.skip_first_batches(prepared, 1)) == whole[2:]
        save(accelerator)
    skipped = accelerator.skip_first_batches(lazyres.DataLoader(Stream(), 2, seed=0), 3)
    assert rows(skipped) == [(12, 13), (14, 15)]

    if RANKS > 1:  # one process goes on from two
        _, prepared = start(seeded(16, shuffle=True))
        seen = list(itertools.chain(*of_all_ranks(rows(itertools.islice(prepared, 3)))))
        single = seeded(16, shuffle=True)
        single.load_state_dict(prepared.state_dict())
        assert sorted(index for index, _ in seen + rows(single)) == list(range(16))

    accelerator, _ = start([])
    loader = divided()
    accelerator.register_for_checkpointing(loader)
    batches = iter(loader)
    next(batches)
    save(accelerator)
    rest = rows(batches)
    accelerator.load_state(folder / "state")
    assert rows(loader) == rest
    assert len(rest) == 16 // RANKS - 2


def transformers(folder):
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, x):
            got.extend(rows([x]))
            return {"loss": super().forward(x.float()).sum()}

    class Divided(transformers.Trainer):
        def get_train_dataloader(self):
            sampler = data.DistributedSampler(range(8 * RANKS), RANKS, RANK)
            return seeded(8 * RANKS, sampler=sampler, collate_fn=self.data_collator)

    class Prepared(transformers.Trainer):
        def get_train_dataloader(self):
            loader = seeded(8 * RANKS, shuffle=True, collate_fn=self.data_collator)
            return self.accelerator.prepare(loader)

    class Shuffled(transformers.Trainer):
        def get_train_dataloader(self):
            return seeded(8, shuffle=True, collate_fn=self.data_collator)

    def train(kind, checkpoint=None):
        got.clear()
        arguments = transformers.TrainingArguments(
            folder / kind.__name__,
            per_device_train_batch_size=2,
            num_train_epochs=3,
            save_steps=1,
            save_strategy="no" if checkpoint else "steps",
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
        )
        collate = lambda samples: {"x": torch.stack(samples)}  # noqa: E731
        trainer = kind(Model(2, 1), arguments, collate, lazyres.Concurrent(Draws(8 * RANKS)))
        trainer.train(checkpoint and str(folder / kind.__name__ / f"checkpoint-{checkpoint}"))
        trainer.accelerator.wait_for_everyone()
        return list(got)

    got = []
    whole = train(transformers.Trainer)
    assert_each_once(whole[8:10] + train(transformers.Trainer, 5)[:6], 8 * RANKS)
    for kind in (Divided, Prepared, Shuffled):
        whole = train(kind)
        assert len(set(whole)) == 24
        if kind is not Shuffled or RANKS == 1:
            assert_each_once(whole[8:16], 8 * RANKS)
        for steps in (4, 5):
            assert train(kind, steps) == whole[2 * steps :], (kind, steps)


if __name__ == "__main__":
    # Workers start right after collectives here, while gloo's threads may be entering Python.
    # A child that is forked at that moment can hang inside os.fork: CPython's gh-112275.
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["torch"])
    for engine in sys.argv[2:]:
        globals()[engine](Path(sys.argv[1]))
    print("this rank is done")
