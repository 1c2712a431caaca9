import threading
from time import sleep

import h5py

from lazyres._os.private.data_libraries import (
    attributes_owner,
    guard_lock_at_fork,
    holds_global_lock,
)
from tests.support import in_forked_child


def test_the_global_lock_is_seen_inside_a_callback(tmp_path):
    seen = []
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file["x"] = 1
        file.visit(lambda name: seen.append(holds_global_lock()))
    assert (seen, holds_global_lock()) == ([True], False), "h5py has moved _objects.phil._is_owned"


def test_attributes_lead_to_their_owner(tmp_path):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        group = file.create_group("g")
        assert attributes_owner(group.attrs) == group.id, "h5py has changed AttributeManager._id"


def test_a_forked_child_does_not_inherit_the_lock_from_another_thread(tmp_path):
    guard_lock_at_fork()
    inside = threading.Event()
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file["x"] = 1
        thread = threading.Thread(target=file.visit, args=[lambda _: inside.set() or sleep(0.05)])
        thread.start()
        inside.wait()
        assert in_forked_child(lambda: (holds_global_lock(), len(file))) == (False, 1)
        thread.join()
