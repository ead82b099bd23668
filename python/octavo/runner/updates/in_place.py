"""Finding the tensors that a loaded layer holds, and writing new values over them."""

from copy import copy
from typing import Any

from torch import Tensor

from octavo.layers.base import Layer
from octavo.weights.formats.base import FLOATS
from octavo.weights.loader import Loader


def leaves(value: Any) -> list[Any]:
    """The tensors and the settings within a layer's attribute, such as a packed matrix."""
    found, left = [], [value]
    while left:
        value = left.pop()
        if hasattr(value, "__dataclass_fields__"):
            found.append(type(value))
            left += vars(value).values()
        elif isinstance(value, tuple | list):
            left += value
        else:
            found.append(value)
    return found


def loaded_again(layer: Layer, loader: Loader) -> dict[str, Any]:
    """The attributes that loading would set. The layer itself keeps its own."""
    twin = copy(layer)
    twin.load(loader)
    old = vars(layer)
    return {key: new for key, new in vars(twin).items() if key not in old or new is not old[key]}


def overwrite(layer: Layer, attributes: dict[str, Any]) -> bool:
    """Copy these values into the layer's own tensors, if they differ from those only in content."""
    old = list(leaves([vars(layer).get(key) for key in attributes]))
    new = list(leaves(list(attributes.values())))
    if list(map(_layout, old)) != list(map(_layout, new)):
        return False
    for target, source in zip(old, new, strict=True):
        if isinstance(target, Tensor) and target.data_ptr() != source.data_ptr():
            target.copy_(source)
    return True


def holds_floats(layer: Layer) -> bool:
    """Whether a layer has packed matrices, none of which is quantised."""
    tensors = [x for x in leaves(vars(layer).get("packed")) if isinstance(x, Tensor)]
    return bool(tensors) and all(each.dtype in FLOATS for each in tensors)


def keep_old_where_unequal(layer: Layer, one: dict[str, Any], other: dict[str, Any]) -> None:
    """Give `one` the layer's own packed values wherever it differs from `other`."""
    for old, new, twin in zip(
        *(leaves(x["packed"]) for x in (vars(layer), one, other)), strict=True
    ):
        if isinstance(new, Tensor):
            new.copy_(old.where((new != twin) & ~new.isnan(), new))


def _layout(leaf: Any) -> Any:
    return (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf
