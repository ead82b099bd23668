"""The bytes behind a URL. Beyond `data:`, only what the operator has allowed is touched."""

import asyncio
import base64
import os
import re
import reprlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

import aiohttp
from yarl import URL

from octavo.core.options import MediaOptions
from octavo.core.validation import InvalidValue

_MAX_REDIRECTS = 5
_REDIRECTS = 301, 302, 303, 307, 308
_REMOTE = re.compile(r"https?:", re.IGNORECASE)


class MediaUrls:
    """Reads the URLs in prompts, within the options' limits on hosts, folders, size and time."""

    def __init__(self, options: MediaOptions) -> None:
        self._options = options
        self._hosts = {host.lower() for host in options.allowed_media_domains}
        self._folder = None
        if given := options.allowed_local_media_path:
            self._folder = Path(given).expanduser().resolve()
            if not self._folder.is_dir():
                name = "allowed_local_media_path"
                raise InvalidValue(f"{name} must be a folder, and {given} is none", name)

    def read(self, url: str) -> bytes:
        """The bytes of a `data:` or `file:` URL."""
        scheme, _, rest = url.partition(":")
        if scheme.lower() == "data":
            return _decoded(rest)
        if scheme.lower() == "file":
            return self._read_file(rest)
        raise InvalidValue(f"{reprlib.repr(url)} is not a data:, http:, https: or file: URL")

    async def download(self, items: list[Any]) -> list[Any]:
        """The items, with bytes for each http(s) URL. One deadline and size limit cover all."""
        if not any(map(_is_remote, items)):
            return items
        seconds = self._options.media_fetch_timeout
        try:
            return await asyncio.wait_for(self._download(items), seconds)
        except asyncio.TimeoutError:
            raise InvalidValue(
                f"the images did not arrive within {seconds:g} s (media_fetch_timeout); send them "
                f"as data: URLs",
                "prompt",
            ) from None

    def download_now(self, items: list[Any]) -> list[Any]:
        """The blocking form of `download`."""
        if not any(map(_is_remote, items)):
            return items
        with ThreadPoolExecutor(1) as thread:  # The caller's may be running an event loop.
            return thread.submit(asyncio.run, self.download(items)).result()

    async def _download(self, items: list[Any]) -> list[Any]:
        results, room = list(items), self._options.max_media_bytes
        plain = {"Accept-Encoding": "identity"}
        async with aiohttp.ClientSession(headers=plain, auto_decompress=False) as session:
            for i, item in enumerate(items):
                if _is_remote(item):
                    try:
                        results[i] = await self._fetch(session, URL(item), room)
                    except (aiohttp.ClientError, ValueError) as error:
                        raise InvalidValue(
                            f"image {i + 1} cannot be fetched: {error}", "prompt"
                        ) from None
                    room -= len(results[i])
        return results

    async def _fetch(self, session: aiohttp.ClientSession, url: URL, room: int) -> bytes:
        for _ in range(_MAX_REDIRECTS + 1):
            self._check_host(url)
            async with session.get(url, allow_redirects=False) as response:
                if response.status in _REDIRECTS and "Location" in response.headers:
                    url = url.join(URL(response.headers["Location"]))
                    continue
                if response.status != 200:
                    raise InvalidValue(f"{url.host} answered {response.status}; check the URL")
                self._check_size(response.content_length or 0, room)
                body = bytearray()
                async for chunk in response.content.iter_any():
                    body += chunk
                    self._check_size(len(body), room)
                return bytes(body)
        raise InvalidValue(f"it redirects more than {_MAX_REDIRECTS} times; give the final URL")

    def _check_host(self, url: URL) -> None:
        """Check the very `URL` that is then requested, so that no two parsers can disagree."""
        if url.scheme not in ("http", "https"):
            raise InvalidValue("it redirects to a URL that is not http or https")
        if not self._hosts & {url.host, url.raw_host, f"{url.raw_host}:{url.port}"}:
            raise InvalidValue(
                f"{reprlib.repr(url.host)} is not in allowed_media_domains; add it there, or send "
                f"a data: URL"
            )

    def _check_size(self, size: int, room: int) -> None:
        if size > room:
            limit = self._options.max_media_bytes
            raise InvalidValue(f"it passes {limit} bytes (max_media_bytes); use a smaller file")

    def _read_file(self, location: str) -> bytes:
        if self._folder is None:
            raise InvalidValue("file: URLs need allowed_local_media_path; or send a data: URL")
        try:
            # Links are followed first, and what lies outside is refused whether it exists or not.
            path = Path(os.path.realpath(unquote(re.sub(r"^//(localhost)?(?=/)", "", location))))
            if path.is_relative_to(self._folder) and path.is_file():
                self._check_size(path.stat().st_size, self._options.max_media_bytes)
                return path.read_bytes()
        except InvalidValue:
            raise
        except (OSError, ValueError):
            pass
        raise InvalidValue("its URL names no readable file under allowed_local_media_path")


def _is_remote(item: Any) -> bool:
    return isinstance(item, str) and bool(_REMOTE.match(item))


def _decoded(url: str) -> bytes:
    kind, _, text = url.partition(",")
    try:
        data = unquote_to_bytes(text)
        return base64.b64decode(data + b"==") if kind.lower().endswith(";base64") else data
    except ValueError as error:
        raise InvalidValue(f"its data: URL is not valid base64 ({error})") from None
