"""Changed copies of GGUF files, read and written by the format's own library."""

import gguf
import numpy as np

from tests.weights.gguf.originals import finish

TYPES = gguf.GGMLQuantizationType
_OWN_FIELDS = "GGUF.", "general.architecture"


def rewrite(source, path, settings=None, store=None, architecture=None, more=None, **splitting):
    """Copy a file of floats. A setting of None is removed, and `more` has further tensors.

    `store(name, values)` gives a tensor's new values, or its bytes and their type, or None.
    """
    reader, settings = gguf.GGUFReader(source), settings or {}
    architecture = architecture or reader.fields["general.architecture"].contents()
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    for key, field in reader.fields.items():
        if not key.startswith(_OWN_FIELDS) and key not in settings:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in settings.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        stored = store(tensor.name, np.array(tensor.data)) if store else tensor.data
        if stored is not None:
            data, kind = stored if isinstance(stored, tuple) else (stored, None)
            writer.add_tensor(tensor.name, data, raw_dtype=kind)
    for name, values in (more or {}).items():
        writer.add_tensor(name, values)
    finish(writer)
    return path
