import multiprocessing
import pickle
from multiprocessing.connection import Connection

import pytest

from lazyres._os.private import multiprocessing as private
from tests.support import WINDOWS, linux_only, needs_fork, posix_only, run_script

pytestmark = [pytest.mark.versions, pytest.mark.quick]


def test_pickling_for_a_worker_is_told_from_other_pickling():
    class Witness:
        def __reduce__(self):
            seen.append(private.is_pickling_for_worker())
            return int, ()

    seen = []
    pickle.dumps(Witness())
    process = multiprocessing.get_context("spawn").Process(target=abs, args=(Witness(),))
    process.start()
    process.join()
    assert seen == [False, True], "multiprocessing has changed context.get_spawning_popen"


@needs_fork
def test_a_forked_worker_makes_its_own_calls_at_exit_and_not_its_parents(tmp_path):
    source = """
        import multiprocessing
        from lazyres._os.private.multiprocessing import call_at_exit

        is_due = call_at_exit(lambda: print("parent"))
        work = lambda: call_at_exit(lambda: print("child", is_due(), flush=True))
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
    """
    printed = run_script(tmp_path, source)
    assert printed == "child False\nparent\n", "multiprocessing has changed util.Finalize"


def test_the_table_of_reducers_is_where_it_was():
    message = "multiprocessing has moved ForkingPickler._extra_reducers"
    assert Connection in private.extra_reducers(), message


@posix_only("semaphores with names")
def test_a_lock_pickles_as_if_for_a_spawned_process():
    lock = multiprocessing.get_context("spawn").Lock()
    with private.as_if_spawning():
        copy = pickle.loads(pickle.dumps(lock))
    with lock:
        assert not copy.acquire(False), "multiprocessing has changed context.set_spawning_popen"


@linux_only("/dev/shm")
def test_a_process_that_starts_afresh_makes_its_exit_calls_and_leaves_no_semaphore(tmp_path):
    source = """
        import multiprocessing, os, pathlib
        from multiprocessing import forkserver, process, resource_tracker
        from lazyres._os.private import multiprocessing as private

        # These three are assigned, which would succeed after a rename too.
        process._children, forkserver._forkserver, resource_tracker._resource_tracker._fd
        multiprocessing.current_process().daemon = True
        tracked = pathlib.Path("tracked").absolute()
        private.start_afresh(tracked)
        lock = multiprocessing.get_context("spawn").Lock()
        path = pathlib.Path(f"/dev/shm/sem.{lock._semlock.name[1:]}")
        print(multiprocessing.current_process().daemon, path.exists())
        private.unlink_semaphores(tracked)
        private.call_at_exit(lambda: print(path.exists(), flush=True) or os._exit(0))
        private.run_exit_calls()
        os._exit(1)
    """
    message = "multiprocessing has changed Process._config or the resource tracker's messages"
    assert run_script(tmp_path, source) == "False True\nFalse\n", message


def test_every_kind_of_child_gets_the_parents_config(tmp_path):
    source = """
        import multiprocessing
        from lazyres._os.private.multiprocessing import PassedToChildren

        def show():
            print(PassedToChildren("key").get(), flush=True)

        if __name__ == "__main__":
            PassedToChildren("key").set(1)
            for method in multiprocessing.get_all_start_methods():
                child = multiprocessing.get_context(method).Process(target=show)
                child.start()
                child.join()
    """
    printed = run_script(tmp_path, source)
    count = 1 if WINDOWS else 3  # in this process, joblib may have added methods of its own
    assert printed == "1\n" * count, "multiprocessing has changed Process._config"


def test_a_program_of_our_own_runs_as_a_spawned_process(tmp_path):
    source = """
        import multiprocessing, pickle, subprocess
        from lazyres._os.private import multiprocessing as private

        print(__name__, flush=True)
        if __name__ == "__main__":
            process = multiprocessing.get_context("spawn").Process(target=print, args=["ran"])
            program = f"import {private.__name__} as p, os; p.run_as_spawned(os.dup(0))"
            for imports_main in (True, False):
                with private.as_if_spawning():
                    first = private.spawn_preparation(imports_main)
                    sent = pickle.dumps(first) + pickle.dumps(process)
                subprocess.run([*private.spawned_interpreter(), "-c", program], input=sent)
            print(multiprocessing.get_start_method(allow_none=True))
    """
    printed, message = run_script(tmp_path, source).split(), "multiprocessing has changed spawn.py"
    assert printed == ["__main__", "__mp_main__", "ran", "ran", "None"], message


def test_a_spawned_worker_knows_when_it_is_starting(tmp_path):
    source = """
        import multiprocessing
        from lazyres._os.private.multiprocessing import is_worker_starting

        def say():
            print(is_worker_starting(), flush=True)

        say()
        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=say).start()
    """
    printed = run_script(tmp_path, source).split()
    assert printed == ["False", "True", "False"], "multiprocessing has changed _inheriting"
