"""Pooled states as a classifier's probabilities."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from octavo.core.outputs import ClassificationOutput, ClassificationRequestOutput, RequestOutput
from octavo.core.pooling_params import PoolingParams
from octavo.core.validation import InvalidValue
from octavo.frontend.inputs.pooling import PoolingTask
from octavo.models.config.pooling import ClassActivation, Classes

_Numbers = NDArray[np.float64]
_ACTIVATIONS: dict[ClassActivation, Callable[[_Numbers], _Numbers]] = {
    "identity": lambda logits: logits,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "softmax": lambda logits: np.exp(logits - np.logaddexp.reduce(logits)),
    "tanh": np.tanh,
}


class Classifier(PoolingTask):
    """Makes classification requests, and turns their outputs into a number for each label."""

    name = "classify"

    @property
    def classes(self) -> Classes:
        assert self.pooling.classes
        return self.pooling.classes

    def check_params(self, params: PoolingParams) -> None:
        super().check_params(params)
        for name in "dimensions", "normalize":
            if getattr(params, name) is not None:
                raise InvalidValue(f"{name} is for models that embed; leave it out", name)

    def vector(self, output: RequestOutput, params: PoolingParams) -> _Numbers:
        logits = self._pooled(output).astype(np.float64)
        if self.classes.is_log_odds:
            logits = logits[1:] - logits[0]
        activation = "identity" if params.use_activation is False else self.classes.activation
        return _ACTIVATIONS[activation](logits)

    def output(self, output: RequestOutput, params: PoolingParams) -> ClassificationRequestOutput:
        probs = ClassificationOutput(self.vector(output, params).tolist())
        return ClassificationRequestOutput(
            output.request_id, probs, output.prompt_token_ids, output.num_cached_tokens
        )

    def _checked(self, tokens: list[int]) -> list[int]:
        """As in transformers, a decoder is read at its last token that is not padding."""
        end = len(super()._checked(tokens))
        while end > 1 and tokens[end - 1] == self.classes.padding:
            end -= 1
        return tokens[:end]
