"""Training runs that die by SIGKILL, and go on in new processes: killed.py FOLDER.

This process only imports the frameworks, which is what takes time. Each rank of each run is a fork
of it, and writes its batches to FOLDER/FRAMEWORK-RANKS/RUN-RANK.jsonl.
"""

import functools
import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator
from lightning import Fabric, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import Trainer as TransformersTrainer
from transformers import TrainingArguments

import lazyres
from tests.integrations.resuming import BATCH_SIZE, EPOCHS, KILLED_AT, SAVED_AT, STEPS, Damaged


class Run:
    """One rank of a run that is "whole", "killed" or "resumed"."""

    def __init__(self, name, folder, rank, ranks):
        self.name = name
        self.ranks = ranks
        self.is_resumed = name == "resumed"
        self.checkpoints = folder / ("whole" if name == "whole" else "killed")
        self.log = folder / f"{name}-{rank}.jsonl"
        self.steps = 0

    def loader(self, **options):
        return lazyres.DataLoader(
            Damaged(STEPS * BATCH_SIZE * self.ranks),
            BATCH_SIZE,
            shuffle=True,
            num_workers=2 if self.ranks == 1 else 0,  # a fork beside gloo's threads can hang
            concurrency="auto",
            max_failures=1,
            seed=0,
            **options,
        )

    def step(self, batch):
        with self.log.open("a") as file:
            print(json.dumps(batch.tolist()), file=file)
        self.steps += 1
        if self.name == "killed" and self.steps == KILLED_AT:
            if self.ranks > 1:
                dist.barrier()  # so that neither dies of the other's death
            os.kill(os.getpid(), signal.SIGKILL)

    def is_time_to_save(self):
        return self.name == "killed" and self.steps == SAVED_AT

    def devices(self):
        strategy = "ddp" if self.ranks > 1 else "auto"
        return {"accelerator": "cpu", "devices": self.ranks, "strategy": strategy}


def lightning(run, estimate=False):
    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch, _):
            run.step(batch)
            return self.layer(batch.float()).sum()

        def configure_optimizers(self):
            if estimate:
                assert self.trainer.estimated_stepping_batches == EPOCHS * STEPS
            return torch.optim.SGD(self.parameters(), 0)

    saving = ModelCheckpoint(run.checkpoints, "{step}", every_n_train_steps=SAVED_AT, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(max_epochs=EPOCHS, callbacks=saving, **quiet, **run.devices())
    path = run.checkpoints / f"step={SAVED_AT}.ckpt" if run.is_resumed else None
    trainer.fit(Model(), run.loader(), ckpt_path=path)


def fabric(run):
    fabric = Fabric(**run.devices())
    fabric.launch()
    loader = run.loader()
    state = {"loader": fabric.setup_dataloaders(loader)}
    if run.is_resumed:
        fabric.load(run.checkpoints, state)
    for _ in range(loader.epoch, EPOCHS):
        for batch in state["loader"]:
            run.step(batch)
            if run.is_time_to_save():
                fabric.save(run.checkpoints, state)


def accelerate(run):
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(run.loader())
    if run.is_resumed:
        accelerator.load_state(run.checkpoints)
    for _ in range(loader.epoch, EPOCHS):
        for batch in loader:
            run.step(batch)
            if run.is_time_to_save():
                accelerator.save_state(run.checkpoints)


def transformers(run):
    class Model(torch.nn.Linear):
        def forward(self, x):
            run.step(x)
            return {"loss": super().forward(x.float()).sum()}

    class Prepared(TransformersTrainer):
        def get_train_dataloader(self):
            loader = run.loader(collate_fn=lambda samples: {"x": torch.stack(samples)})
            return self.accelerator.prepare(loader)

    arguments = TrainingArguments(
        run.checkpoints,
        per_device_train_batch_size=BATCH_SIZE,
        num_train_epochs=EPOCHS,
        save_steps=SAVED_AT,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    Prepared(Model(2, 1), arguments).train(resume_from_checkpoint=run.is_resumed)


FRAMEWORKS = {
    "lightning": lightning,
    "estimated_steps": functools.partial(lightning, estimate=True),
    "fabric": fabric,
    "accelerate": accelerate,
    "transformers": transformers,
}


def run_rank(train, name, folder, rank, ranks):
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        # The frameworks want an address, but use the group that they find.
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        store = folder / f"{name}.store"
        dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=ranks)
    train(Run(name, folder, rank, ranks))
    if ranks > 1:
        dist.barrier()


def run_ranks(train, name, folder, ranks):
    jobs = [
        multiprocessing.Process(target=run_rank, args=(train, name, folder, rank, ranks))
        for rank in range(ranks)
    ]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    expected = -signal.SIGKILL if name == "killed" else 0
    assert [job.exitcode for job in jobs] == [expected] * ranks, (folder.name, name)


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    for framework, train in FRAMEWORKS.items():
        for ranks in (1, 2):
            folder = Path(sys.argv[1], f"{framework}-{ranks}")
            folder.mkdir()
            for name in ("whole", "killed", "resumed"):
                run_ranks(train, name, folder, ranks)
