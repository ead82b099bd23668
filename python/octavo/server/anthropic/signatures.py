"""The signatures of thinking blocks. They prove nothing, but clients send them back.

So reasoning that a client asked not to be shown travels in the signature, and the model still has
it on the next turn.
"""

import base64

_PREFIX = "octavo:"


def signature_of(hidden: str) -> str:
    return base64.b64encode((_PREFIX + hidden).encode()).decode()


def hidden_in(signature: str) -> str:
    """The reasoning in a signature. Another server's has none that can be read."""
    try:
        text = base64.b64decode(signature).decode()
    except ValueError:
        return ""
    return text.removeprefix(_PREFIX) if text.startswith(_PREFIX) else ""
