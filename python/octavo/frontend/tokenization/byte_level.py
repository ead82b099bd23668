"""The symbols in which byte-level BPE writes bytes."""


def _alphabet() -> dict[str, int]:
    """A printable byte is written as itself, and the others are numbered from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)).difference(printable))
    return {chr(b): b for b in printable} | {chr(0x100 + i): b for i, b in enumerate(others)}


BYTE_LEVEL = _alphabet()
"""Each symbol's byte."""
