"""Hashing a block must not stop the training thread."""

import sys
import threading

import xxhash

from relight._base.checksums import BLOCK_SIZE, digest


def test_other_threads_run_while_a_block_is_hashed():
    block = bytes(BLOCK_SIZE)
    may_run = threading.Event()
    has_run = []
    thread = threading.Thread(target=lambda: has_run.append(may_run.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # The thread now gets the GIL only if this one gives it up.
    try:
        thread.start()
        may_run.set()
        for _ in range(10_000):
            result = digest(block)
            if has_run:
                break
        assert has_run
    finally:
        sys.setswitchinterval(interval)
        thread.join()
    assert result == xxhash.xxh3_128_digest(block)
