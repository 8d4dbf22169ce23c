"""What needs no torch: errors, boxes, memory, threads, checksums and the typed tree."""

VERSION = "0.1.0"
