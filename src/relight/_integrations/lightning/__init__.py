"""What is behind `relight.lightning`. Every private name of Lightning's that relight uses is in this package.

Lightning is published as two packages, so nothing here imports it: classes come from the objects that are passed in.

    store, paths, keys, mirror   write and read the dict that Lightning saves
    sharded                      has the FSDP and model-parallel strategies go through the store
    attachment                   what `attach` puts into a Trainer
    latest                       finds what `ckpt_path="last"` means
    bookmarks, reentry           note where in its loops a fit is, and go on from there
    hooks, loaders, logged       the parts of a bookmark
    check                        the side of `relight check`
"""
