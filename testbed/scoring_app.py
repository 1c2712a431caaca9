"""A Flask app that scores the rows of a request with a model, through a DataLoader."""

from __future__ import annotations

import os
import threading
import time
from typing import Any

import torch
from flask import Flask, request

import lazyres

app = Flask(__name__)
torch.set_num_threads(1)
model = torch.nn.Linear(4, 1).requires_grad_(False)
model.weight.fill_(1), model.bias.zero_()  # so that a row's score is its sum


class Rows(lazyres.LazyDataset[torch.Tensor]):
    log = lazyres.LazyResource(lambda self: open(os.devnull, "w"))  # noqa: SIM115

    def __init__(self, rows: list[list[float]]) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> torch.Tensor:
        self.log.write(f"row {index}\n")
        return torch.tensor(self.rows[index], dtype=torch.float32)


@app.post("/<kind>")
def score(kind: str) -> Any:
    dataset, options = Rows(request.json), {"batch_size": 8, "num_workers": 2, "timeout": 30}
    if kind == "stock":
        loader = torch.utils.data.DataLoader(dataset, **options)
    else:
        loader = lazyres.DataLoader(
            lazyres.Concurrent(dataset) if kind == "concurrent" else dataset, **options
        )
    try:
        return [score for batch in loader for score in model(batch).flatten().tolist()]
    except Exception as error:
        return repr(error), 500


@app.post("/usage")
def usage() -> Any:
    time.sleep(0.2)  # lets the last request's threads end
    names = [thread.name for thread in threading.enumerate()]
    return [len(os.listdir("/dev/fd")), sum(name.startswith("lazyres") for name in names)]
