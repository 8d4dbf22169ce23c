"""Jobs on pretended hosts, which can be stopped at any call to storage, and then woken or killed.

A job is a thread, with every thread that it starts. Only `os`, `fcntl`, `socket` and `obstore` are intercepted, so this
works with any version of relight.
"""

import concurrent.futures
import contextlib
import errno
import fcntl
import os
import socket
import threading

import obstore
import pytest
from obstore.exceptions import PermissionDeniedError

PATIENCE = 60  # seconds
_OS_CALLS = "open stat lstat listdir scandir mkdir rmdir unlink remove rename replace link pread write pwrite ftruncate"
_OBSTORE_CALLS = "get head list list_with_delimiter put copy delete"
_DECISIVE_CALLS = {"unlink", "remove", "rename", "replace", "put", "delete"}


class Job:
    """One life of a training script. The test's thread calls the methods, and the job's own threads call `call`.

    Args:
        host: The name of its host.
        has_flock: Whether `flock` works within a host. It never reaches another one.
        is_away: Tells whether a path or a key can't be reached at the moment.
    """

    def __init__(self, host, has_flock, is_away):
        self.host, self.has_flock, self._is_away = host, has_flock, is_away
        self.calls = {"any": 0, "decisive": 0}  # A decisive call replaces or deletes something.
        self.stops = set()  # It stops before each of these, given as a key of `calls` and a count.
        self.reached = set()  # the stops at which it stands
        self.stopped_at = None  # the call that it is about to make, in words
        self.threads = []
        self._is_dead = False
        self._one_call = threading.RLock()  # A thread that stops while it holds this stops all the others.
        self._changed = threading.Condition()
        self._pool = concurrent.futures.ThreadPoolExecutor(1, initializer=self._adopt_thread)
        self._work = None

    def begin(self, work):
        """Starts `work`. It counts as done once the threads that it started have ended too."""
        self._work = self._pool.submit(self._run, work)
        self._work.add_done_callback(self._notify)

    def go_on(self):
        """Lets the job run until it stops or its work is done, and tells whether it is done."""
        with self._changed:
            if not self._changed.wait_for(lambda: self.stopped_at or self._work.done(), PATIENCE):
                raise TimeoutError(f"the job on {self.host} hangs")
            return not self.stopped_at

    def wake(self):
        with self._changed:
            self.stopped_at = None
            self._changed.notify_all()

    def result(self):
        return self._work.result()

    def kill(self, clean_up):
        """No more of its calls reach storage. `clean_up` frees what the system would take from a dead process."""
        self._is_dead = True
        self.wake()
        self._pool.submit(self._run, clean_up).exception(PATIENCE)
        self._pool.shutdown()

    def call(self, name, path, make_call, refusal):
        with self._one_call:
            kinds = ["any", "decisive"] if name in _DECISIVE_CALLS else ["any"]
            self.reached = self.stops & {(kind, self.calls[kind]) for kind in kinds}
            if self.reached and not self._is_dead:
                with self._changed:
                    self.stopped_at = f"{name} {path}"
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: not self.stopped_at)
            for kind in kinds:
                self.calls[kind] += 1
            if self._is_dead or self._is_away(path):
                raise refusal()
            return make_call()

    def _adopt_thread(self):
        threading.current_thread().job = self

    def _run(self, work):
        try:
            return work()
        finally:
            while self.threads:
                self.threads.pop(0).join()

    def _notify(self, _):
        with self._changed:
            self._changed.notify_all()


def _current_job():
    return getattr(threading.current_thread(), "job", None)


def _no_disk():
    return OSError(errno.ENOTCONN, os.strerror(errno.ENOTCONN))


def _no_bucket():
    return PermissionDeniedError("status code: 403 Forbidden: AccessDenied")


def _path_of(target, folder_fd=None):
    if isinstance(target, int):
        with contextlib.suppress(OSError):
            return os.readlink(f"/proc/self/fd/{target}")
        return ""
    path = os.fsdecode(target)
    return path if folder_fd is None else os.path.join(_path_of(folder_fd), path)


def _disk_call(name, real, root):
    def call(*args, **kwargs):
        job = _current_job()
        path = _path_of(args[0], kwargs.get("dir_fd", kwargs.get("src_dir_fd"))) if job and args else ""
        if not path.startswith(root):
            return real(*args, **kwargs)
        return job.call(name, path.removeprefix(root), lambda: real(*args, **kwargs), _no_disk)

    return call


def _bucket_call(name, real):
    def call(store, key, *args, **kwargs):
        if job := _current_job():
            return job.call(name, key, lambda: real(store, key, *args, **kwargs), _no_bucket)
        return real(store, key, *args, **kwargs)

    return call


class _Upload:
    """A small object is sent when it is closed, so that is the call which counts."""

    def __init__(self, file, key):
        self._file, self._key = file, key

    def __getattr__(self, name):
        return getattr(self._file, name)

    def close(self):
        _bucket_call("upload", lambda *_: self._file.close())(None, self._key)


@contextlib.contextmanager
def pretending(root):
    """Inside it, jobs have their own hosts, and their calls to buckets and to files under `root` can be stopped."""
    start, flock, fsync = threading.Thread.start, fcntl.flock, os.fsync
    gethostname, open_writer = socket.gethostname, obstore.open_writer

    def start_in_job(thread):
        thread.job = job = _current_job()
        start(thread)
        if job and not thread.daemon:
            job.threads.append(thread)

    def flock_within_host(*args):
        job = _current_job()
        if not job:
            flock(*args)
        elif not job.has_flock:  # Otherwise it succeeds, since two living jobs never share a host.
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_in_job)
        patch.setattr(socket, "gethostname", lambda: job.host if (job := _current_job()) else gethostname())
        patch.setattr(fcntl, "flock", _disk_call("flock", flock_within_host, f"{root}/"))
        patch.setattr(os, "fsync", lambda fd: None if _current_job() else fsync(fd))  # Nothing here loses power.
        for name in _OS_CALLS.split():
            patch.setattr(os, name, _disk_call(name, getattr(os, name), f"{root}/"))
        for name in _OBSTORE_CALLS.split():
            patch.setattr(obstore, name, _bucket_call(name, getattr(obstore, name)))
        patch.setattr(obstore, "open_writer", lambda store, key, **more: _Upload(open_writer(store, key, **more), key))
        yield
