"""Readers and writers for other tools' formats.

Reading starts at `detection.open_foreign` and has three layers. `pickles` turns a pickle into data, `files` finds the
pickles and the tensors in a file, and `tools` says what each tool's keys and file names mean. The result is a
`source.ForeignSource`. Writing is in `export`.
"""
