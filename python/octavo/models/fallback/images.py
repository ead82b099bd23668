"""Images for the fallback: transformers' own processor and tower, run on one image at a time.

An image's embeddings are what the whole model hands its decoder for a prompt of that image alone.
That is right only if nothing else about the image reaches the decoder; loading checks it.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.modeling_layers import GradientCheckpointingLayer

from octavo.core.system.progress import note_progress
from octavo.layers.rotary import RotarySpec, StepRotary, on_axes
from octavo.models.config.processors import image_processor_of, processor_settings
from octavo.models.image_input import Array, ImageInput, PreparedImage, Preprocessor
from octavo.models.vision.tower import VisionTower
from octavo.weights.repository import LoadError, Repository

DecoderInputs = Callable[[Mapping[str, Tensor]], dict[str, Any]]
"""Gives the keywords of the decoder's call, from those of the whole model's."""


def has_grids(hf: Any) -> bool:
    """Whether a model's positions follow the rows and columns of its images."""
    return hasattr(hf.base_model, "get_rope_index")


class ImagePositions(StepRotary):
    """The time, row and column of each token of a step, for a family that rotates by them."""

    ids: Tensor
    """`[3, tokens]`, or `[tokens]` in a step with no image."""

    def __init__(self) -> None:
        super().__init__(RotarySpec((), axes=(0, 1, 2)))

    def write(self, positions: Tensor, frequencies: Tensor) -> None:
        self.ids = positions.T.squeeze(0)


class FallbackTower(VisionTower):
    """All that transformers' model does to an image before its decoder."""

    def __init__(self, hf: Any, decoder: nn.Module, decoder_inputs: DecoderInputs) -> None:
        super().__init__(hf.config.image_token_id)
        self.has_grids = has_grids(hf)
        self._config, self._decoder_inputs = hf.config, decoder_inputs
        self._stacks = [
            list(each)
            for each in set(hf.modules()) - set(decoder.modules())
            if isinstance(each, nn.ModuleList)
            and len(set(map(type, each))) == 1
            and isinstance(each[0], GradientCheckpointingLayer)
        ]
        for block in chain(*self._stacks):
            block.register_forward_hook(lambda *_: note_progress())
        self._frontends: Any = None

    def open(self, repository: Repository) -> None:
        """Load a processor of the runner's own, for `check` and `largest_image`."""
        settings, _ = (repository.find(n) for n in ("tokenizer_config.json", "tokenizer.json"))
        if settings is None:
            raise LoadError(f"{repository} has no tokenizer_config.json, which its processor needs")
        tokenizer = transformers.AutoTokenizer.from_pretrained(settings.parent)
        stored = repository.read_json("processor_config.json") or {}
        images = image_processor_of(processor_settings(repository, "image_processor"), {})
        self._own = _processor(self._config, stored, images, tokenizer)

    def prepare(self, picture: Any, preprocessor: Preprocessor) -> PreparedImage:
        if self._frontends is None:
            parts = preprocessor.settings, preprocessor.image_processor, preprocessor.tokenizer
            self._frontends = _processor(self._config, *parts)
        return self._prepare(picture, self._frontends)

    def forward(self, image: ImageInput) -> Tensor:
        inputs = self._on_device({name: image[name] for name in image.arrays})
        embeddings = self._decoder_inputs(inputs)["inputs_embeds"]
        return embeddings[inputs["input_ids"] == self.image_token]

    def largest_image(self) -> dict[str, NDArray[Any]]:
        arrays = self._prepare(Image.new("RGB", (1536, 1536)), self._own).arrays
        return {name: np.asarray(each) for name, each in arrays.items()}

    def check(self) -> None:
        """Raise unless a prompt of two images gives the decoder what we would make of its parts."""
        with _first_blocks_only(self._stacks):
            self._check()

    def _check(self) -> None:
        noise = np.random.default_rng(0).integers(256, size=(2, 60, 120, 3), dtype=np.uint8)
        pictures = [Image.fromarray(noise[0]), Image.fromarray(noise[1].swapaxes(0, 1))]
        text = self._placeholder(self._own).join(["One", "two", "three"])
        whole = self._on_device(_process(self._own, text, pictures))

        tokens: list[int] = []
        images: list[Tensor] = []
        grids = []
        for token in self._own.tokenizer.encode(text, add_special_tokens=False):
            if token != self.placeholder:
                tokens.append(token)
                continue
            prepared = self._prepare(pictures[len(images)], self._own)
            if prepared.grid:
                grids.append((len(tokens) + prepared.tokens.index(token), *prepared.grid))
            tokens += prepared.tokens
            images.append(self(ImageInput({n: Array.of(a) for n, a in prepared.arrays.items()})))
        if tokens != whole["input_ids"][0].tolist():
            raise LoadError("an image's tokens depend on the rest of the prompt")

        theirs = self._decoder_inputs(whole)
        ours = self._decoder_inputs({"input_ids": whole["input_ids"]})["inputs_embeds"].clone()
        ours[whole["input_ids"] == self.image_token] = torch.cat(images)
        gaps = (theirs.pop("inputs_embeds") - ours).float().norm(dim=2)
        if (gaps > 0.02 * ours.float().norm(dim=2)).any():
            raise LoadError("an image's embeddings depend on the rest of the prompt")
        _check_positions(theirs.pop("position_ids", None), on_axes(np.arange(len(tokens)), grids))
        _check_masks(theirs.pop("attention_mask", None), len(tokens))
        for name, given in theirs.items():
            if any(map(torch.is_tensor, tree_leaves(given))):
                raise LoadError(f"its decoder takes {name} of an image")

    def _prepare(self, picture: Any, processor: Any) -> PreparedImage:
        arrays = _process(processor, self._placeholder(processor), [picture])
        tokens, grid = arrays["input_ids"][0].tolist(), None
        if self.has_grids:
            _, rows, columns = arrays["image_grid_thw"][0].tolist()
            merged = math.isqrt(rows * columns // tokens.count(self.image_token))
            grid = rows // merged, columns // merged
        return PreparedImage(tokens, arrays, grid)

    def _placeholder(self, processor: Any) -> str:
        return processor.tokenizer.convert_ids_to_tokens(self.placeholder)

    def _on_device(self, arrays: Mapping[str, NDArray[Any]]) -> dict[str, Tensor]:
        return {
            name: self.as_activations(each)
            if each.dtype.kind == "f"
            else torch.tensor(each, device=self.device)
            for name, each in arrays.items()
        }


@contextmanager
def _first_blocks_only(stacks: list[list[Any]]) -> Iterator[None]:
    """Have each block repeat the output of its stack's first, since whole towers take minutes."""
    with ExitStack() as undo:
        for first, *others in stacks:
            kept: dict[str, Any] = {}
            keep = first.register_forward_hook(lambda _, __, out, kept=kept: kept.update(out=out))
            undo.enter_context(keep)
            for block in others:
                block.forward = lambda *_, kept=kept, **__: kept["out"]
                undo.callback(delattr, block, "forward")
        yield


def _processor(config: Any, stored: Mapping[str, Any], images: Any, tokenizer: Any) -> Any:
    """The family's processor, without the parts for video and sound, which need more libraries."""
    family = transformers.PROCESSOR_MAPPING[type(config)]
    accepted = inspect.signature(family.__init__).parameters
    values = {name: stored[name] for name in stored.keys() & accepted.keys()}
    values |= dict.fromkeys(family.get_attributes())

    class Lenient(family):  # type: ignore[misc,valid-type]
        def check_argument_for_proper_class(self, *_: Any) -> None:
            return

    return Lenient(**values | {"image_processor": images, "tokenizer": tokenizer})


def _process(processor: Any, text: str, pictures: list[Any]) -> dict[str, NDArray[Any]]:
    inputs = processor(
        text=[text], images=[pictures], add_special_tokens=False, return_tensors="np"
    )
    return {name: np.asarray(each) for name, each in inputs.items() if name != "attention_mask"}


def _check_positions(given: Tensor | None, ours: NDArray[np.int_]) -> None:
    """`ours` is `[tokens, 3]`. A family may put the tokens' plain places before those axes."""
    theirs = (
        np.arange(len(ours)) if given is None else given.cpu().numpy().reshape(-1, len(ours))[-3:]
    )
    if not (theirs == ours.T).all():
        raise LoadError("it numbers an image's positions in a way of its own")


def _check_masks(masks: Any, length: int) -> None:
    places = torch.arange(length)
    for mask in filter(torch.is_tensor, tree_leaves(masks)):
        if not hasattr(mask, "sees") or mask.sees(places[:, None], places).triu(1).any():
            raise LoadError("an image's tokens see each other both ways")
