"""The names of dtypes, in our indexes and in safetensors headers."""

import torch

# Our name for a dtype is the one that torch prints, such as "bfloat16".
BY_NAME = {str(value).removeprefix("torch."): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
NAMES = {dtype: name for name, dtype in BY_NAME.items()}

QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
# Each element of these is a pair of four-bit values, which torch can't cast.
PACKED_FLOATS = {dtype for dtype, name in NAMES.items() if name.endswith("_x2")}

FROM_SAFETENSORS = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
TO_SAFETENSORS = {dtype: name for name, dtype in FROM_SAFETENSORS.items()}
