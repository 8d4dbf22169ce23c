"""Writers for other tools' formats. Each plans its files from a `Conversion`, and reads no tensor."""

from collections.abc import Callable

from relight._foreign.export import accelerate, dcp, fairseq, handwritten, lightning, safetensors, timm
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
}
