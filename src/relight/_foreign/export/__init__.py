"""Writers for other tools' formats.

A writer takes components from a `Conversion` and returns its files as lists of segments, without reading any tensor.
`publisher.publish` then streams the tensors from the source into those files. A new format needs a module with a
`write` function, and a line in `WRITERS`.
"""

from collections.abc import Callable

from relight._foreign.export import accelerate, dcp, fairseq, handwritten, lightning, safetensors, timm, trainer
from relight._foreign.export.conversion import Conversion
from relight._foreign.export.publisher import Output

WRITERS: dict[str, Callable[[Conversion], Output]] = {
    "torch": handwritten.write,
    "safetensors": safetensors.write,
    "dcp": dcp.write,
    "accelerate": accelerate.write,
    "timm": timm.write,
    "fairseq": fairseq.write,
    "lightning": lightning.write,
    "trainer": trainer.write,
}
