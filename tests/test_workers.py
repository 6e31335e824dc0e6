"""Workers end with their parent and keep to their device; folders may lack locks."""

import errno
import os
import subprocess
import sys
import time
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from fastai.callback.core import Callback
from fastai.torch_core import defaults
from helpers import quick

from outheads.study import workers
from outheads.study.store import Store, locked
from outheads.utils import files


@pytest.mark.slow
def test_workers_end_within_seconds_of_kill_9():
    code = "import helpers; helpers.quick(out='study', n_jobs=2, epochs=100_000, recipe='sgd:schedule=drops')"
    paths = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    env = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "OUTHEADS_CHECKPOINT_SECONDS": "1"}
    parent = subprocess.Popen([sys.executable, "-c", code], env=env)
    try:
        deadline = time.monotonic() + 200
        while len(list(Path().glob("study/checkpoints/*.safetensors"))) < 2:
            assert parent.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        family = psutil.Process(parent.pid).children(recursive=True)
    finally:
        parent.kill()
        parent.wait()
    _, alive = psutil.wait_procs(family, timeout=5)
    alive = [each for each in alive if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
    for each in alive:
        each.kill()
    assert len(family) >= 2 and not alive


@pytest.mark.slow
def test_a_worker_that_has_grown_is_not_restarted():
    def work(megabytes, save):
        sys.kept = b"x" * (megabytes * 2**20)
        time.sleep(1.1)  # loky looks for leaks once a second
        return os.getpid()

    crew = workers.Processes(2, Store(Path()))
    assert len({crew.submit(partial(work, megabytes)).result() for megabytes in (0, 500, 0)}) == 1


class Idle:
    """Stands in for a worker's executor. Its fits end when the test says so."""

    def __init__(self, _, initializer, initargs, **settings):
        initializer(*initargs)

    def submit(self, work):
        self.work = work
        return Future()

    def shutdown(self, kill_workers):
        pass


@pytest.fixture
def gpus_taken(monkeypatch):
    """Processes are stand-ins on a machine with three GPUs. This lists the GPU that each has taken."""
    taken = []
    monkeypatch.setattr(workers, "_EXECUTORS", {})
    monkeypatch.setattr(workers, "ProcessPoolExecutor", Idle)
    monkeypatch.setattr(workers, "Thread", lambda **_: SimpleNamespace(start=lambda: None))
    monkeypatch.setattr(workers.signal, "signal", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)
    return taken


def test_a_replaced_worker_gets_the_gpu_that_was_left(gpus_taken):
    crew = workers.Processes(3, Store(Path()))
    futures = [crew.submit(print) for _ in range(3)]
    futures[1].set_exception(RuntimeError("it died"))
    crew.submit(print)
    assert gpus_taken == [0, 1, 2, 1]


def test_turning_the_gpu_off_reaches_a_worker(gpus_taken, monkeypatch):
    for here in (False, None):
        monkeypatch.setattr(defaults, "use_cuda", here)
        workers.Processes(2, Store(Path())).submit(lambda save: defaults.use_cuda)
        monkeypatch.setattr(defaults, "use_cuda", None)  # as in a new process
        assert workers._EXECUTORS[0, 2].work() is here


@pytest.fixture
def here(monkeypatch):
    """Any number of workers runs in this process. Lists the crew of each fit that begins."""
    events, submit = [], workers.Workers.submit
    monkeypatch.setattr(workers, "Processes", workers.Workers)
    monkeypatch.setattr(workers.Workers, "submit", lambda crew, work: events.append(crew) or submit(crew, work))
    return events


class Greedy(Callback):
    def __init__(self, is_short):
        self.is_short = is_short

    def before_batch(self):
        if self.is_short():
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def test_fits_that_lack_memory_together_are_run_fewer_at_a_time(here):
    study = quick(n_jobs=4, epochs=1, cbs=Greedy(lambda: here[0].size > 2))
    assert set(study.runs["status"]) == {"ok"} and here[0].size == 2


def test_a_fit_that_lacks_memory_alone_names_the_cure(here):
    errors = quick(n_jobs=2, seeds=1, cbs=Greedy(lambda: True)).runs["error"]
    assert all("batches of 32 images of 8 × 8" in error and "No smaller batch fits" in error for error in errors)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS], ids=errno.errorcode.get)
def test_a_folder_without_locks_works(code, monkeypatch, recwarn):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    for _ in range(2):
        assert set(quick(out="study", seeds=1, epochs=1).runs["status"]) == {"ok"}
    if not any("cannot be locked" in str(each.message) for each in recwarn):
        with locked(Path("study")), pytest.raises(BlockingIOError, match="delete .lock"), locked(Path("study")):
            pass


@pytest.mark.skipif(sys.platform == "darwin", reason="it does not list a process's maps")
def test_what_is_read_keeps_no_file_mapped():
    files.write_tensors(Path("checkpoint.safetensors"), {"x": torch.ones(10_000)})
    tensors, _ = files.read_tensors(Path("checkpoint.safetensors"))
    assert not [each for each in psutil.Process().memory_maps() if "checkpoint.safetensors" in each.path]
    assert tensors["x"].sum() == 10_000


def test_a_file_is_replaced_once_its_reader_has_finished(monkeypatch):
    replace, until = Path.replace, time.monotonic() + 0.2

    def as_on_windows(old, new):
        if time.monotonic() < until:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(old, new)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    files.write_bytes(Path("checkpoint"), b"new")
    assert Path("checkpoint").read_bytes() == b"new"
