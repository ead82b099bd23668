"""The sound of WebM and MP4 files, which browsers and phones record and libsndfile cannot read."""

from collections.abc import Iterator
from io import BytesIO
from itertools import chain

import numpy as np
from numpy.typing import NDArray

# FFmpeg also reads playlists, which name other files and URLs, and decodes a video to probe it.
_OPTIONS = {
    "format_whitelist": "matroska,webm,mov,mp4,m4a,aac",
    "protocol_whitelist": "none",
    "codec_whitelist": "aac,alac,flac,mp3float,opus,libopus,vorbis,pcm_s16le,pcm_s24le,pcm_f32le",
}
_BLOCK = 1 << 15  # Samples of each channel.


class Undecodable(Exception):
    """A file whose sound cannot be decoded. The message gives the reason, usually FFmpeg's."""


def read_blocks(file: bytes) -> Iterator[tuple[NDArray[np.float32], int]]:
    """The first audio track, as blocks of `[samples, channels]`, each with its rate."""
    try:
        import av  # It is large, and most recordings do without it.
    except ImportError:
        raise Undecodable("WebM and M4A need `pip install 'octavo[audio]'`") from None
    try:
        with av.open(
            BytesIO(file), "r", container_options=_OPTIONS, metadata_errors="ignore"
        ) as box:
            if not box.streams.audio:
                raise Undecodable("it has no audio track")
            to_floats = av.AudioResampler("flt", frame_size=_BLOCK)
            for frame in chain(box.decode(audio=0), [None]):
                for block in to_floats.resample(frame):
                    yield block.to_ndarray().reshape(block.samples, -1), block.sample_rate  # type: ignore[misc]
    except av.FFmpegError as error:
        raise Undecodable(error.strerror) from None
    except (ValueError, OSError) as error:  # The track changes its format, or points elsewhere.
        raise Undecodable(str(error).rstrip(".")) from None
