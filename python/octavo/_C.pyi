# The native module. Its functions take positional tensors, as csrc/bindings lists them; the typed
# interface is `octavo.ops`.
from typing import Any

def __getattr__(name: str) -> Any: ...
