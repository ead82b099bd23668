"""Prompts with images."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
import transformers
from PIL import Image

from octavo.core.bounded_cache import BoundedCache
from octavo.core.messages import MultiModalItem
from octavo.core.options import EngineOptions
from octavo.core.prompts import Prompt
from octavo.core.validation import InvalidValue, PromptTooLong
from octavo.frontend.inputs.media.images import open_picture
from octavo.frontend.inputs.media.urls import MediaUrls
from octavo.frontend.inputs.processors.config import processor_settings
from octavo.frontend.inputs.processors.text import InputProcessor, ProcessedPrompt
from octavo.frontend.inputs.prompt_fields import Fields, attached, digest_of
from octavo.frontend.tokenization.tokenizer import Tokenizer
from octavo.models.info import ImageEncoderInfo, ModelInfo
from octavo.models.tiles import Tiles
from octavo.weights.repository import LoadError, Repository

_CACHE_BYTES = 128 << 20
_CACHED_DIGESTS = 4096


class _Processed(NamedTuple):
    """An image's tokens in a prompt, and its encoded `Tiles`."""

    tokens: list[int]
    data: bytes


class ImageProcessor(InputProcessor):
    """The processor for vision-language models. It tiles images, and caches the recent ones."""

    modality = "image"

    def __init__(
        self, model: ModelInfo, options: EngineOptions, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(model, options, tokenizer)
        assert isinstance(model.encoder, ImageEncoderInfo)
        repository = Repository(options.model)
        self._tower, self.placeholder = model.encoder, model.encoder.placeholder
        self._options = options.media
        self._urls = MediaUrls(options.media)
        self._cache = BoundedCache[_Processed](_CACHE_BYTES, lambda each: len(each.data))
        self._digests = BoundedCache[str](_CACHED_DIGESTS, lambda _: 1)
        self._processor = _image_processor(repository, options.media.mm_processor_kwargs or {})
        try:
            self._tile(Image.new("RGB", (48, 16)))
        except Exception as error:  # transformers checks its settings only as it uses them.
            raise LoadError(
                f"the image processor does not suit the model: {error}. Check "
                f"mm_processor_kwargs, and the preprocessor_config.json of {repository}."
            ) from None
        # Before there was chat_template.jinja, a processor kept its template here.
        legacy = repository.read_json("chat_template.json")
        if tokenizer and legacy and not repository.has("chat_template.jinja"):
            tokenizer.hf.chat_template = legacy.get("chat_template")

    async def download(self, prompt: Prompt) -> Prompt:
        if not isinstance(prompt, Mapping) or not (images := self._images(prompt)):
            return prompt
        fetched: Any = {**prompt, "multi_modal_data": {"image": await self._urls.download(images)}}
        return fetched

    def _with_media(self, content: ProcessedPrompt, fields: Fields) -> ProcessedPrompt:
        """Replace each placeholder with its image's tokens, and attach the images."""
        images = self._images(fields)
        places = [i for i, token in enumerate(content.tokens) if token == self.placeholder]
        if len(places) != len(images):
            name = self._tokenizer.decode([self._tower.placeholder]) if self._tokenizer else "token"
            raise InvalidValue(
                f"the prompt has {len(places)} of the placeholder {name} and {len(images)} images; "
                f"give one placeholder for each image",
                "prompt",
            )
        tokens: list[int] = []
        media, done = [], 0
        for number, (place, image) in enumerate(
            zip(places, self._urls.download_now(images), strict=True), 1
        ):
            try:
                digest, (expanded, data) = self._load(image, content.cache_salt)
            except InvalidValue as error:
                raise InvalidValue(f"image {number}: {error}", "prompt") from None
            tokens += content.tokens[done:place]
            positions = [i for i, t in enumerate(expanded, len(tokens)) if t == self.placeholder]
            media.append(MultiModalItem(digest, positions, data))
            tokens += expanded
            done = place + 1
            if len(tokens) - media[0].positions[0] > self._max_length:
                raise PromptTooLong(
                    self._max_length,
                    f"with image {number} the prompt passes max_model_len={self._max_length}, of "
                    f"which that image takes {len(expanded)}; send fewer images",
                )
        return content._replace(tokens=tokens + content.tokens[done:], media=tuple(media))

    def _images(self, fields: Fields) -> list[Any]:
        images, limit = attached(fields, "image"), self._options.max_images
        if len(images) > limit:
            raise InvalidValue(
                f"{len(images)} images are over the limit of {limit} (limit_mm_per_prompt); "
                f"send fewer",
                "prompt",
            )
        return images

    def _load(self, image: Any, salt: str | None) -> tuple[str, _Processed]:
        """An image's digest, and its tokens and tiles.

        The salt is in the digest, or the speed of an answer would tell what others had sent.
        """
        given = self._urls.read(image) if isinstance(image, str) else image
        picture = cache(lambda: open_picture(given, self._options.max_image_pixels))

        def identify() -> str:
            return digest_of(picture().tobytes(), picture().size, salt)

        # A file that has been seen is not decoded. Pixels in memory may have changed since.
        is_file = isinstance(given, bytes)
        digest = self._digests.get(digest_of(given, salt), identify) if is_file else identify()
        return digest, self._cache.get(digest, lambda: self._process_image(picture()))

    def _process_image(self, picture: Image.Image) -> _Processed:
        processed, tiles = self._tile(picture)
        tile = [self._tower.placeholder] * self._tower.tile_tokens
        tokens = self._tower.expand_placeholder(
            tile, processed, lambda text: self.tokenizer.encode(text, False)
        )
        return _Processed(tokens, msgspec.msgpack.encode(tiles))

    def _tile(self, picture: Image.Image) -> tuple[Any, Tiles]:
        """The output of transformers' image processor, and the tiles in it."""
        processor, side = self._processor, self._tower.tile_side
        processed = processor(
            [picture], do_rescale=False, do_normalize=False, **self._tower.processor_kwargs
        )
        pixels = np.asarray(processed["pixel_values"])
        if pixels.shape[-3:] != (3, side, side):
            raise ValueError(f"its tiles have the shape {pixels.shape[-3:]}, not {(3, side, side)}")
        tiles = Tiles(pixels.astype(np.uint8, copy=False).tobytes())
        if processor.do_rescale:
            tiles.scale = processor.rescale_factor
        if processor.do_normalize:
            tiles.mean = np.ravel(processor.image_mean).tolist()
            tiles.deviation = np.ravel(processor.image_std).tolist()
        return processed, tiles


def _image_processor(repository: Repository, overrides: dict[str, Any]) -> Any:
    """transformers' processor for Pillow: it needs no torchvision, and rounds alike everywhere."""
    values = processor_settings(repository, "image_processor")
    name = str(values.get("image_processor_type")).removesuffix("Fast").removesuffix("Pil") + "Pil"
    if (kind := getattr(transformers, name, None)) is None:
        raise LoadError(f"transformers has no {name}, which {repository} needs; upgrade it")
    if unknown := [key for key in overrides if not hasattr(kind, key)]:
        raise LoadError(f"{name} has no setting {unknown[0]}; take it out of mm_processor_kwargs")
    try:
        return kind.from_dict(values | overrides)
    except (TypeError, ValueError) as error:
        raise LoadError(f"{name} refuses its settings: {error}") from None
