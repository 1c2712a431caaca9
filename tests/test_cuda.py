"""What only a GPU can show. Without one, these are skipped."""

import itertools
import pickle
import time

import pytest
import torch
from torch.utils import data

import lazyres
from tests.support import THREADS, epoch, loader
from tests.support.samples import Function

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SIZE = 48
# Small tensors leave a worker by value, and large ones through shared memory.
LARGE = 50_000


@pytest.fixture(autouse=True)
def cuda_in_use():
    """As in a trainer, whose model is on the GPU before its loader starts."""
    torch.ones(1, device="cuda")


def wait(index):
    """Later samples finish first, so the order of turns depends on the concurrency."""
    with lazyres.waiting():
        time.sleep(0.004 * (-index % 4))


class Rows(lazyres.LazyDataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        wait(index)
        return {"index": index, "large": torch.full((LARGE,), float(index)), "draw": torch.rand(2)}


def ours(dataset, method="fork", workers=0, **options):
    return loader(dataset, method, workers, batch_size=8, kind=lazyres.DataLoader, **options)


def pinning(method="fork", workers=2, **options):
    return ours(Rows(), method, workers, collate_fn=None, pin_memory=True, **options)


def assert_pinned_and_right(batches):
    # The copies run in the background, so memory that was used again too soon would show.
    on_gpu = []
    for batch in batches:
        assert all(tensor.is_pinned() for tensor in batch.values())
        on_gpu.append(batch["large"].to("cuda", non_blocking=True))
    expected = torch.arange(SIZE, dtype=torch.float32, device="cuda")[:, None].expand(-1, LARGE)
    assert torch.equal(torch.cat(on_gpu), expected)


ONE_CALL = {"concurrency": "auto", "max_failures": 2, "seed": 0}


@pytest.mark.parametrize("options", [{}, ONE_CALL], ids=["plain", "one call"])
def test_batches_from_processes_are_pinned(start_method, options):
    batches = pinning(start_method, persistent_workers=True, **options)
    for _ in range(2):
        assert_pinned_and_right(batches)
        assert batches.stats().samples == SIZE


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{"workers": 0}, THREADS], ids=["no workers", "threads"])
def test_batches_without_processes_are_pinned(options):
    assert_pinned_and_right(pinning(concurrency="auto", **options))


def test_the_stock_loader_pins_concurrent_batches():
    dataset = lazyres.Concurrent(Rows())
    assert_pinned_and_right(loader(dataset, batch_size=8, collate_fn=None, pin_memory=True))


def test_batches_that_were_pinned_ahead_are_not_counted_as_taken():
    def draws(batches):
        return [batch["draw"].tolist() for batch in batches]

    stopped, resumed, whole = (pinning(shuffle=True, **ONE_CALL) for _ in range(3))
    before = draws(itertools.islice(stopped, 2))
    resumed.load_state_dict(stopped.state_dict())
    assert before + draws(resumed) == draws(whole)


@pytest.mark.parametrize("options", [{"seed": 0}, {"concurrency": "auto"}])
def test_samples_leave_the_training_loops_draws_on_the_gpu_alone(options):
    torch.manual_seed(1)
    expected = [torch.rand((), device="cuda").item() for _ in range(SIZE // 8)]
    torch.manual_seed(1)
    assert [torch.rand((), device="cuda").item() for _ in ours(Rows(), **options)] == expected


def test_reseeding_around_a_wait_aligns_draws_on_the_gpu():
    def load(index):
        draws = []
        for _ in ("image", "mask"):
            torch.manual_seed(index)
            wait(index)
            draws.append(torch.rand((), device="cuda").item())
        return draws

    expected = [load(index) for index in range(SIZE)]
    assert epoch(ours(Function(load, SIZE), concurrency="auto")) == expected


class HoldsGenerator(Rows):
    def __init__(self):
        self.generator = torch.Generator("cuda").manual_seed(0)

    def __getitem__(self, index):
        wait(index)
        return torch.rand((), generator=self.generator, device="cuda").item()


def test_a_held_generator_on_the_gpu_does_not_repeat():
    expected = epoch(ours(HoldsGenerator(), seed=0))
    assert len(set(expected)) == SIZE
    assert epoch(ours(HoldsGenerator(), "spawn", 2, concurrency="auto", seed=0)) == expected


@pytest.mark.parametrize("options", [{}, ONE_CALL], ids=["plain", "one call"])
def test_forked_workers_leave_alone_what_the_dataset_holds_on_the_gpu(options):
    dataset = Rows()
    dataset.generator = torch.Generator("cuda")
    dataset.model = torch.nn.Linear(2, 2).cuda()
    dataset.weights = torch.ones(SIZE, device="cuda")
    samples = epoch(ours(dataset, workers=2, **options))
    assert [sample["index"] for sample in samples] == list(range(SIZE))


class Scaled(Rows):
    def __init__(self):
        self.scale = torch.tensor(3.0, device="cuda")

    @lazyres.resource
    def offset(self):
        return torch.ones(2, device="cuda")

    def __getitem__(self, index):
        wait(index)
        return self.scale * index + self.offset


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_tensors_on_the_gpu_go_to_workers_and_come_back(method):
    batches = ours(Scaled(), method, 2, collate_fn=None, persistent_workers=True, **ONE_CALL)
    rows = torch.cat(list(batches))
    assert rows.is_cuda
    assert rows.tolist() == [[3.0 * index + 1] * 2 for index in range(SIZE)]


@pytest.mark.parametrize("options", [{"concurrency": "auto"}, {"workers": 2, **THREADS}])
def test_samples_run_on_the_callers_stream_and_under_its_autocast(options):
    def load(index):
        wait(index)
        ones = torch.ones(2, 2, device="cuda")
        return torch.cuda.current_stream(), (ones @ ones).dtype

    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream), torch.autocast("cuda", torch.bfloat16):
        assert set(epoch(ours(Function(load, SIZE), **options))) == {(stream, torch.bfloat16)}


def test_a_stream_that_one_sample_enters_is_not_anothers():
    streams = [torch.cuda.Stream() for _ in range(4)]

    def load(index):
        with torch.cuda.stream(streams[index % 4]):
            wait(index)
            return torch.cuda.current_stream() == streams[index % 4]

    assert all(epoch(ours(Function(load, SIZE), concurrency="auto")))


@pytest.mark.parametrize("options", [{}, {"concurrency": "auto"}, ONE_CALL])
def test_the_gpu_as_the_default_device(options):
    """torch then needs the loader's generator on the GPU."""
    with torch.device("cuda"):
        batches = ours(Rows(), shuffle=True, generator=torch.Generator("cuda"), **options)
        samples = epoch(batches)
    assert sorted(sample["index"] for sample in samples) == list(range(SIZE))
    assert all(sample["draw"].is_cuda for sample in samples)


@pytest.mark.parametrize("save", [torch.save, pickle.dump])
def test_a_dict_that_was_saved_from_the_gpu_serves_forked_workers(tmp_path, save):
    with open(tmp_path / "rows.pt", "wb") as file:
        save({i: torch.full((2,), i, device="cuda") for i in range(SIZE)}, file)

    class Saved(Rows):
        rows = lazyres.pickle_dict(tmp_path / "rows.pt")

        def __getitem__(self, index):
            return self.rows[index].tolist()

    assert epoch(ours(Saved(), workers=2)) == [[i, i] for i in range(SIZE)]


def test_serve_refuses_a_tensor_on_the_gpu():
    with lazyres.serve([torch.ones(1, device="cuda")], authkey="key") as server:

        class Remote(Rows):
            rows = lazyres.rpc_ref(server.address, authkey="key")

        with pytest.raises(TypeError, match=r"Call \.cpu\(\) first"):
            Remote().rows[0]


def test_check_names_cuda_as_what_breaks_forked_workers():
    report = lazyres.check(Scaled())
    assert not report.ok
    assert "CUDA" in str(report)


def test_an_adopted_dataset_keeps_its_tensors_on_the_gpu(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(SIZE)))

    class Plain(data.Dataset):
        def __init__(self):
            self.file = open(tmp_path / "rows", "rb")  # noqa: SIM115
            self.scale = torch.tensor(2, device="cuda")

        def __len__(self):
            return SIZE

        def __getitem__(self, index):
            self.file.seek(index)
            return (self.scale * self.file.read(1)[0]).item()

    dataset = lazyres.adopt(Plain())
    assert epoch(ours(dataset, "spawn", 2)) == [2 * i for i in range(SIZE)]
