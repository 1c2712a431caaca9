import pytest
from botocore.exceptions import ClientError
from torch.utils.data import ConcatDataset, Dataset, IterableDataset

import lazyres
from tests.support import QUICKEST, epoch, loader, shown, stop
from tests.support.errors import ERRORS, Failing, Plain, Rich, Stopping, made_at_run_time

pytestmark = pytest.mark.versions


class Catching(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __getitem__(self, index):
        try:
            return self.inner[index]
        except Rich as error:
            error.seen = True
            raise
        except ERRORS[index][1] as error:
            return str(error)


def check_all(dataset, method=QUICKEST, **options):
    batches = iter(loader(dataset, method, workers=1, batch_size=1, **options))
    for index, (make, kind, attributes) in enumerate(ERRORS):
        with pytest.raises(kind) as arrived:
            next(batches)
        assert type(arrived.value) is kind
        assert str(arrived.value) == str(make())
        assert {name: getattr(arrived.value, name) for name in attributes} == attributes
        assert f"sample {index} of" in shown(arrived.value)
        assert "raise ERRORS[index][0]()" in shown(arrived.value)
    stop(batches)


def test_errors_arrive_with_class_attributes_traceback_and_index(start_method):
    check_all(Failing(), start_method)


@pytest.mark.filterwarnings("ignore:Concurrent gets one sample")
@pytest.mark.parametrize(
    "dataset",
    [ConcatDataset([Failing()]), lazyres.Concurrent(Plain())],
    ids=["concat", "concurrent"],
)
def test_errors_are_faithful_through_wrappers(dataset):
    check_all(dataset)


def test_wrapper_in_the_worker_catches_the_error_as_what_it_is():
    assert epoch(loader(Catching(Failing()), sampler=[0, 4])) == [
        str(ERRORS[0][0]()),
        str(made_at_run_time()),
    ]
    with pytest.raises(Rich) as arrived:
        epoch(loader(Catching(Failing()), sampler=[2]))
    assert (arrived.value.seen, arrived.value.inner.args) == (True, ("inner",))


def test_error_outside_a_worker_is_the_very_same_object():
    with pytest.raises(Rich) as arrived:
        Failing()[2]
    assert type(arrived.value) is Rich
    assert "sample 2 of Failing" in shown(arrived.value)


class Stream(lazyres.LazyMixin, IterableDataset):
    def __iter__(self):
        yield 0
        raise made_at_run_time()


def test_error_in_a_stream_is_faithful():
    with pytest.raises(ClientError) as arrived:
        epoch(loader(Stream()))
    assert arrived.value.operation_name == "GetObject"
    assert "item 1 of" in shown(arrived.value)


@pytest.mark.parametrize("dataset", [Stopping(), lazyres.Concurrent(Stopping())])
def test_stop_iteration_in_a_sample_does_not_end_the_epoch_in_silence(dataset):
    with pytest.raises(RuntimeError, match="StopIteration"):
        epoch(loader(dataset, sampler=[0, 1]))


class Rewording(Catching):
    def __getitem__(self, index):
        try:
            return self.inner[0]
        except KeyError as error:
            if index:
                raise type(error)("reworded") from error
            return error


def test_wrapper_may_return_the_error_or_raise_another_of_its_type():
    (error,) = epoch(loader(Rewording(Failing()), sampler=[0]))
    assert (type(error), error.args) == (KeyError, (("a", 1),))
    with pytest.raises(KeyError) as arrived:
        epoch(loader(Rewording(Failing()), sampler=[1]))
    assert arrived.value.args == ("reworded",)


def test_getitem_can_still_be_called_with_its_own_keyword():
    class Squares(lazyres.LazyDataset):
        def __getitem__(self, idx):
            return [0, 1, 4][idx]

    class Shifted(Squares):
        def __getitem__(self, item, by=1):
            return super().__getitem__(idx=item) + by

    assert Squares().__getitem__(idx=2) == 4
    assert Shifted().__getitem__(item=2, by=3) == 7
    with pytest.raises(IndexError) as raised:
        Squares().__getitem__(idx=3)
    assert "while loading sample 3" in shown(raised.value)
