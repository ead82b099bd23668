"""The helpers that scripts import from vLLM's `utils`."""

from uuid import uuid4

from octavo.utils.argparse_utils import FlexibleArgumentParser as FlexibleArgumentParser


def random_uuid() -> str:
    """A new request id."""
    return uuid4().hex
