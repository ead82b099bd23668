"""Recordings in any form, to one channel of float32 samples at a model's rate."""

from collections.abc import Iterator
from io import BytesIO
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo.core.validation import InvalidValue
from octavo.weights.repository import LoadError

try:
    import soundfile
    import soxr
except (ImportError, OSError) as error:
    raise LoadError(f"a speech model needs `pip install 'octavo[audio]'` ({error})") from None

Samples = NDArray[np.float32]

_BLOCK = 1 << 18  # Samples decoded at once, over all channels.
_UNKNOWN_LENGTH = 1 << 62  # libsndfile gives more frames than this for a stream that states none.
_MAX_CHANNELS = 8
_MAX_RATE = 1 << 31


def decode_audio(file: bytes, rate: int, max_seconds: float) -> Samples:
    """Block by block, since a small file may hold hours."""
    try:
        with soundfile.SoundFile(BytesIO(file)) as sound:
            if sound.frames < _UNKNOWN_LENGTH:
                _check_length(sound.frames / sound.samplerate, max_seconds)
            stream = soxr.ResampleStream(sound.samplerate, rate, 1)
            pieces, frames = [], 0
            while len(block := sound.read(_BLOCK // sound.channels, "float32", always_2d=True)):
                frames += len(block)
                _check_length(frames / sound.samplerate, max_seconds)
                pieces.append(stream.resample_chunk(block.mean(1)))
    except soundfile.LibsndfileError as error:
        raise InvalidValue(
            f"the recording cannot be decoded ({error.error_string.rstrip('.')}); send WAV, FLAC, "
            f"MP3 or Ogg",
            "prompt",
        ) from None
    pieces.append(stream.resample_chunk(np.zeros(0, np.float32), last=True))
    return _checked(np.concatenate(pieces))


def resampled(samples: Any, given_rate: Any, rate: int, max_seconds: float) -> Samples:
    """From floats, with the channels, if any, along either axis."""
    array = np.asarray(samples) if hasattr(samples, "__array__") else np.empty(0, object)
    mono = array.ndim == 1 or (array.ndim == 2 and 0 < min(array.shape) <= _MAX_CHANNELS)
    hertz = float(given_rate) if isinstance(given_rate, Real) else 0.0
    if not (mono and array.dtype.kind == "f" and 1 <= hertz <= _MAX_RATE):
        raise InvalidValue(
            "audio must be a file's bytes or (samples, rate), with an array of floats from -1 to 1",
            "prompt",
        )
    _check_length(max(array.shape) / hertz, max_seconds)
    array = array.astype(np.float32)
    array = array.mean(int(np.argmin(array.shape))) if array.ndim == 2 else array
    return _checked(array if hertz == rate else soxr.resample(array, hertz, rate))


def split_at_pauses(samples: Samples, longest: int, rate: int) -> Iterator[Samples]:
    """Each piece ends amid the quietest fifth of a second in its last third."""
    span, search = rate // 5, longest // 3
    while len(samples) > longest:
        energy = np.square(samples[longest - search : longest], dtype=np.float64).cumsum()
        end = longest - search + int(np.argmin(energy[span:] - energy[:-span])) + span // 2
        yield samples[:end]
        samples = samples[end:]
    yield samples


def _check_length(seconds: float, limit: float) -> None:
    if seconds > limit:
        raise InvalidValue(
            f"the recording is over {limit:g} s long (max_audio_seconds); split it", "prompt"
        )


def _checked(samples: Samples) -> Samples:
    # Far beyond full scale, the spectrum's squares would overflow. NaN fails this test too.
    if not len(samples) or not np.abs(samples).max() < 1e6:
        raise InvalidValue("the recording must have samples, from -1 to 1; check it", "prompt")
    return samples
