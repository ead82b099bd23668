"""What `batch_invariant=True` asks of a model, beyond the ops' own switch."""

from octavo.core.validation import InvalidValue
from octavo.models.model import Model
from octavo.ops.runtime import fallbacks

_OPTION = "batch_invariant"


def check_model(model: Model, attention_backend: str) -> None:
    """Refuse a model that leaves any sum to torch, which may choose its order by the batch."""
    if not model.recordable:
        raise InvalidValue(
            f"{_OPTION} needs one of Octavo's own families, and this model runs through "
            f"transformers' modules. Drop the option, or model_impl if you passed it.",
            _OPTION,
        )
    if attention_backend != "native":
        raise InvalidValue(
            f"{_OPTION} needs Octavo's own attention, and this model would use "
            f"{attention_backend}. Drop the option, or attention_backend if you passed it.",
            _OPTION,
        )


def check_kernels() -> None:
    """Likewise, once the first-start check has put torch in the place of a wrong kernel."""
    if fallbacks.in_torch():
        raise InvalidValue(
            f"{_OPTION} cannot be kept, since plain torch stands in for a kernel that is wrong on "
            f"this GPU. Drop the option, and report the output of `octavo doctor` as a bug.",
            _OPTION,
        )
