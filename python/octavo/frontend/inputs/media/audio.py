"""Recordings in any form, to one channel of float32 samples at a model's rate."""

from collections.abc import Iterator
from io import BytesIO
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo.core.validation import InvalidValue
from octavo.frontend.inputs.media import containers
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
_UNRECOGNISED = 1  # libsndfile's code for a format that is not one of its own.
_FAINT = 1e-3  # Of full scale.
_CLICK_SPANS = 2  # Of 50 ms each. A syllable takes more.


def decode_audio(file: bytes, rate: int, max_seconds: float) -> Samples:
    """A file's samples at `rate`. It is decoded in blocks, since a small file may hold hours."""
    stream, pieces, frames = None, [np.zeros(0, np.float32)], 0
    try:
        for block, given_rate in _read_blocks(file, max_seconds):
            frames += len(block)
            _check_length(frames / given_rate, max_seconds)
            stream = stream or soxr.ResampleStream(given_rate, rate, 1)
            pieces.append(stream.resample_chunk(block.mean(1)))
    except (soundfile.LibsndfileError, containers.Undecodable) as error:
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        raise InvalidValue(
            f"the recording cannot be decoded ({cause}); send WAV, FLAC, MP3, Ogg, WebM or M4A",
            "prompt",
        ) from None
    if stream:
        pieces.append(stream.resample_chunk(np.zeros(0, np.float32), last=True))
    return _checked(np.concatenate(pieces))


def resampled(samples: Any, given_rate: Any, rate: int, max_seconds: float) -> Samples:
    """One channel at `rate`, from an array of floats with any channels along either axis."""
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
    """Pieces of up to `longest` samples. Each ends in the quietest 0.2 s of its last third."""
    span, search = rate // 5, longest // 3
    while len(samples) > longest:
        energy = np.square(samples[longest - search : longest], dtype=np.float64).cumsum()
        end = longest - search + int(np.argmin(energy[span:] - energy[:-span])) + span // 2
        yield samples[:end]
        samples = samples[end:]
    yield samples


def is_silent(samples: Samples, rate: int) -> bool:
    """Whether a recording is both faint and steady. Even faint speech swells and fades."""
    if np.abs(samples).max() > _FAINT:
        return False
    span = rate // 20
    spans = samples[: len(samples) // span * span].reshape(-1, span)
    power = spans.var(1, dtype=np.float64)
    power = power[power > 0]  # Recorders pad with zeros, beside which any hiss would be a swell.
    return not len(power) or int((power > 2 * np.quantile(power, 0.1)).sum()) <= _CLICK_SPANS


def audible(samples: Samples) -> Samples:
    """The recording, raised if it is faint to the ordinary level that models were trained on."""
    peak = float(np.abs(samples).max())
    return samples if peak > _FAINT else (samples / np.float64(peak) * 0.25).astype(np.float32)


def _read_blocks(file: bytes, max_seconds: float) -> Iterator[tuple[Samples, int]]:
    """Blocks of `[samples, channels]`, each with its rate."""
    try:
        sound = soundfile.SoundFile(BytesIO(file))
    except soundfile.LibsndfileError as error:
        if error.code != _UNRECOGNISED:
            raise
        yield from containers.read_blocks(file)
        return
    with sound:
        if sound.frames < _UNKNOWN_LENGTH:
            _check_length(sound.frames / sound.samplerate, max_seconds)
        while len(block := sound.read(_BLOCK // sound.channels, "float32", always_2d=True)):
            yield block, sound.samplerate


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
