"""Loaders that know where they are, and go on from there after a restore.

Every loader derives from `loader.Loader`, which counts epochs and batches. They differ in how they find their place:

    DataLoader   `relight.DataLoader`. It computes the order and each sample's seed, so it can start anywhere.
    Rebuilt      `resumable` of torch's own loader. It draws the sampler again and restores each worker's state.
    Replayed     `resumable` of any other loader. It runs the pass again and throws the used batches away.
    Tracker      A `Replayed` that sits inside a loader which Accelerate has prepared.

These words are used throughout the package:

    pass    One run of a `for` loop over a loader. `epoch` is the number of the pass.
    place   How far a loader has got, with all that it needs to go on from there.
    setup   How a loader was built. A stored place only fits a loader with the same setup.
    key     What a sampler yields, which is usually an index into the dataset.
    left    Said of a pass whose iterator was dropped before its end, as by `break`.
    mark    A worker's state after one batch.
    stream  An iterable dataset.

A loader is used from the training thread only. What runs in worker processes derives from `worker_pool.WorkerJob`.
"""

# Importing this registers the hooks that let a forked worker's dataset use obstore.
import relight._storage.obstore_forks  # noqa: F401
