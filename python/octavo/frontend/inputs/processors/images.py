"""Prompts with images."""

import threading
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

import msgspec
from PIL import Image

from octavo.core.bounded_cache import BoundedCache
from octavo.core.messages import MultiModalItem
from octavo.core.options import EngineOptions
from octavo.core.prompts import Prompt
from octavo.core.validation import InvalidValue, PromptTooLong
from octavo.frontend.inputs.media.images import open_picture
from octavo.frontend.inputs.media.urls import MediaUrls
from octavo.frontend.inputs.processors.preprocessor import PillowPreprocessor
from octavo.frontend.inputs.processors.text import InputProcessor, ProcessedPrompt
from octavo.frontend.inputs.prompt_fields import Fields, attached, digest_of
from octavo.frontend.tokenization.tokenizer import Tokenizer
from octavo.models.config.processors import processor_settings
from octavo.models.info import ImageEncoderInfo, ModelInfo
from octavo.weights.repository import LoadError, Repository

_CACHE_BYTES = 128 << 20
_CACHED_DIGESTS = 4096


class _Processed(NamedTuple):
    """An image's tokens in a prompt, and its encoded `ImageInput`."""

    tokens: list[int]
    data: bytes
    grid: tuple[int, int] | None


class ImageProcessor(InputProcessor):
    """The processor for vision-language models. It prepares images, and caches the recent ones."""

    modality = "image"

    def __init__(
        self, model: ModelInfo, options: EngineOptions, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(model, options, tokenizer)
        assert isinstance(model.encoder, ImageEncoderInfo)
        self._repository = repository = Repository(options.model)
        self._tower, self.placeholder = model.encoder, model.encoder.placeholder
        self._options = options.media
        self._urls = MediaUrls(options.media)
        self._cache = BoundedCache[_Processed](_CACHE_BYTES, lambda each: len(each.data))
        self._digests = BoundedCache[str](_CACHED_DIGESTS, lambda _: 1)
        stored = {} if self._tower.refusal else processor_settings(repository, "image_processor")
        whole = {} if self._tower.refusal else repository.read_json("processor_config.json") or {}
        self._settings = whole, stored, options.media.mm_processor_kwargs or {}
        self._preprocessor: PillowPreprocessor | None = None
        self._loading = threading.Lock()
        if options.media.mm_processor_kwargs and not self._tower.refusal:
            try:
                self._process_image(Image.new("RGB", (48, 16)))
            except InvalidValue as error:
                raise LoadError(str(error)) from None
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
        if self._tower.refusal:
            return content
        places = [i for i, token in enumerate(content.tokens) if token == self.placeholder]
        if len(places) != len(images):
            name = self._tokenizer.decode([self._tower.placeholder]) if self._tokenizer else "token"
            raise InvalidValue(
                f"the prompt has {len(places)} of the placeholder {name} and {len(images)} images; "
                f"give one placeholder for each image",
                "prompt",
            )
        if not images:
            return content
        self.check_tokens("prompt", content.tokens)
        tower, tokens, media = self._tower, content.tokens[: places[0]], []
        ends = [*places[1:], len(content.tokens)]
        for number, (image, place, end) in enumerate(
            zip(self._urls.download_now(images), places, ends, strict=True), 1
        ):
            try:
                digest, (expanded, data, grid) = self._load(image, content.cache_salt)
            except InvalidValue as error:
                raise InvalidValue(f"image {number}: {error}", "prompt") from None
            self._extend(tokens, expanded)
            numbered = enumerate(expanded, len(tokens) - len(expanded))
            positions = [i for i, token in numbered if token == tower.image_token]
            media.append(MultiModalItem(digest, positions, data, grid, tower.bidirectional))
            if len(tokens) - media[0].positions[0] > self._max_length:
                raise PromptTooLong(
                    self._max_length,
                    f"with image {number} the prompt passes max_model_len={self._max_length}, of "
                    f"which that image takes {len(expanded)}; send fewer or smaller images",
                )
            self._extend(tokens, content.tokens[place + 1 : end])
        return content._replace(tokens=tokens, media=tuple(media))

    def _images(self, fields: Fields) -> list[Any]:
        images, limit = attached(fields, "image"), self._options.max_images
        if images and self._tower.refusal:
            raise InvalidValue(self._tower.refusal, "prompt")
        if len(images) > limit:
            raise InvalidValue(
                f"{len(images)} images are over the limit of {limit} (limit_mm_per_prompt); "
                f"send fewer",
                "prompt",
            )
        return images

    def _load(self, image: Any, salt: str | None) -> tuple[str, _Processed]:
        """An image's digest, and its tokens and pixels.

        The salt is in the digest, or the speed of an answer would tell what others had sent. So
        are the processor's settings, as pages may be kept from one start to the next.
        """
        given = self._urls.read(image) if isinstance(image, str) else image
        picture = cache(lambda: open_picture(given, self._options.max_image_pixels))

        def identify() -> str:
            return digest_of(picture().tobytes(), picture().size, salt, self._settings)

        # A file that has been seen is not decoded. Pixels in memory may have changed since.
        is_file = isinstance(given, bytes)
        digest = self._digests.get(digest_of(given, salt), identify) if is_file else identify()
        return digest, self._cache.get(digest, lambda: self._process_image(picture()))

    def _process_image(self, picture: Image.Image) -> _Processed:
        try:
            preprocessor = self._loaded_preprocessor()
            prepared = self._tower.prepare(picture, preprocessor)
        except InvalidValue:
            raise
        except LoadError as error:
            raise InvalidValue(str(error)) from None
        except Exception as error:  # transformers checks its settings only as it uses them.
            raise InvalidValue(
                f"the image processor does not suit the model: {error}. Check "
                f"mm_processor_kwargs, and the preprocessor_config.json of {self._repository}."
            ) from None
        data = msgspec.msgpack.encode(preprocessor.input_of(prepared))
        return _Processed(prepared.tokens, data, prepared.grid)

    def _loaded_preprocessor(self) -> PillowPreprocessor:
        """It is made for the first image, as importing transformers would slow every start."""
        with self._loading:
            if self._preprocessor is None:
                self._preprocessor = PillowPreprocessor(*self._settings, lambda: self.tokenizer)
            return self._preprocessor

    def _extend(self, tokens: list[int], more: list[int]) -> None:
        """Join two runs of tokens. Line breaks that meet are tokenised as one text would be."""
        if self._tokenizer is None:
            tokens += more
            return
        decode = self._tokenizer.decode

        def breaks(run: Iterable[int]) -> list[int]:
            return list(takewhile(lambda token: set(decode([token])) == {"\n"}, run))

        if (last := breaks(reversed(tokens))) and (first := breaks(more)):
            tokens[-len(last) :] = self._tokenizer.encode(decode(last + first), False)
            more = more[len(first) :]
        tokens += more
