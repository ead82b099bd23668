#!/usr/bin/env python3
"""Prints each wheel's size and largest parts, and fails if one is over the limit."""

import argparse
import sys
import zipfile
from pathlib import Path

MB = 1_000_000


def report(wheel: Path) -> float:
    """Prints what is in `wheel`, and returns its size in MB."""
    with zipfile.ZipFile(wheel) as archive:
        parts = sorted(archive.infolist(), key=lambda part: -part.compress_size)
    size = wheel.stat().st_size / MB
    print(f"{wheel.name}: {size:.2f} MB")
    for part in parts[:5]:
        packed, unpacked = part.compress_size / MB, part.file_size / MB
        print(f"  {packed:7.2f} MB ({unpacked:.2f} unpacked)  {part.filename}")
    return size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", nargs="+", type=Path)
    parser.add_argument("--limit", type=float, default=200, help="in MB (default: %(default)s)")
    args = parser.parse_args()
    if others := [str(wheel) for wheel in args.wheels if not zipfile.is_zipfile(wheel)]:
        parser.error(f"not a wheel: {', '.join(others)}")
    if large := [wheel.name for wheel in args.wheels if report(wheel) > args.limit]:
        sys.exit(
            f"over {args.limit:g} MB: {', '.join(large)}. Build fewer architectures or kernels, "
            "and see that no library was bundled."
        )


if __name__ == "__main__":
    main()
