"""Getting and decoding images and audio. Every server here is the test's own, on loopback."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile

from octavo.core.options import MediaOptions
from octavo.frontend.inputs.media.audio import decode_audio, is_silent, resampled, split_at_pauses
from octavo.frontend.inputs.media.images import open_picture
from octavo.frontend.inputs.media.urls import MediaUrls
from octavo.frontend.inputs.processors import images
from tests.tiny_media import data_url, in_container, picture, recording, saved, speech, with_images

PICTURE = picture(0, 96, 72)
GREY = PICTURE.convert("L")


def distance(file, expected):
    """The mean difference of a channel, of 255."""
    opened = open_picture(file, 1 << 20)
    assert opened.mode == "RGB" and opened.size == expected.size
    return np.abs(np.asarray(opened, int) - np.asarray(expected.convert("RGB"), int)).mean()


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_a_photograph_taken_sideways_is_turned_upright(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    assert distance(saved(PICTURE.rotate(90, expand=True), format, exif=exif), PICTURE) < 5


def test_every_kind_of_colour():
    palette = PICTURE.quantize(16)
    assert distance(saved(palette), palette) == 0
    assert distance(saved(GREY), GREY) == 0
    assert distance(saved(Image.fromarray(np.asarray(GREY, np.uint16) * 257)), GREY) == 0
    assert distance(saved(GREY, "JPEG"), GREY) < 5
    assert distance(saved(PICTURE.convert("CMYK"), "JPEG"), PICTURE) < 5
    assert distance(saved(PICTURE, "JPEG", progressive=True), PICTURE) < 5
    two_frames = saved(PICTURE, "MPO", save_all=True, append_images=[picture(1)])  # As phones do.
    assert distance(two_frames, PICTURE) < 5
    assert distance(np.asarray(PICTURE), PICTURE) == 0


def test_what_is_transparent_becomes_white():
    white, clear = Image.new("RGB", (8, 8), "white"), Image.new("RGBA", (8, 8))
    for file in (
        saved(clear),
        saved(clear, "WEBP", lossless=True),
        saved(clear.convert("LA")),
        saved(Image.new("P", (8, 8)), transparency=0),
    ):
        assert distance(file, white) == 0


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"", "not a PNG"),
        (saved(PICTURE, "TIFF"), "not a PNG"),
        (saved(PICTURE)[:900], "cannot be decoded"),
        (saved(PICTURE, "JPEG")[:900], "cannot be decoded"),
        (saved(PICTURE, "WEBP")[:200], "cannot be decoded"),
        (saved(Image.new("L", (1, 300))), "thinner than"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_broken_images(file, message):
    with pytest.raises(ValueError, match=message):
        open_picture(file, 1 << 20)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_pixels_are_counted_before_they_are_decoded(format):
    file = saved(PICTURE, format)
    with (
        mock.patch.object(ImageFile.ImageFile, "load", side_effect=AssertionError),
        pytest.raises(ValueError, match=r"96 x 72 is over 6911 pixels \(max_image_pixels\)"),
    ):
        open_picture(file, 96 * 72 - 1)


@pytest.mark.parametrize(("room", "decodes"), [(1 << 20, 3), (0, 5)])
def test_a_file_is_decoded_once_for_each_salt(make_llm, tiny_llava, monkeypatch, room, decodes):
    monkeypatch.setattr(images, "_CACHE_BYTES", room)
    monkeypatch.setattr(images, "open_picture", spy := mock.Mock(wraps=open_picture))
    processor = make_llm(tiny_llava, skip_tokenizer_init=False).requests.processor
    file, other = saved(PICTURE), saved(picture(1))
    given = [(file, "a"), (data_url(file), "a"), (other, "a"), (file, "b"), (file, "a")]
    media = [
        processor.process(with_images("<image>", i) | {"cache_salt": s}).media for i, s in given
    ]
    assert [media.index(each) for each in media] == [0, 0, 2, 3, 0]
    assert spy.call_count == decodes


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        _, kind, rest = f"{self.path}/".split("/", 2)
        self.send_response({"to": 302, "loop": 307, "missing": 404}.get(kind, 200))
        self.send_header("Location", unquote(rest[:-1]) if kind == "to" else self.path)
        if kind == "huge":
            self.send_header("Content-Length", "1001")
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(self.server.file)
            while kind in ("endless", "slow") and not self.server.over.wait(0.01):
                self.wfile.write(b"x" * (600 if kind == "endless" else 1))

    def log_message(self, *_):
        pass


@contextmanager
def serving(file=b"x" * 600):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.file, server.asked, server.over = file, [], threading.Event()
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.over.set()
            server.shutdown()


@pytest.fixture
def server():
    with serving() as running:
        yield running


def fetch(server, *paths, **options):
    usual = {"allowed_media_domains": (server.host,), "max_media_bytes": 1000}
    urls = MediaUrls(MediaOptions(**usual | options))
    return urls.download_now([f"http://{server.host}/{path}" for path in paths])


def test_an_allowed_host_is_fetched_through_its_redirects(server):
    assert fetch(server, "to/%2Fimage") == [b"x" * 600]
    assert fetch(server, "image", allowed_media_domains=("127.0.0.1",)) == [b"x" * 600]


def test_no_other_host_is_even_asked(server):
    with serving() as other:
        for allowed in (), (server.host,):
            with pytest.raises(ValueError, match="not in allowed_media_domains"):
                fetch(other, "image", allowed_media_domains=allowed)
        for target in other.host, f"{server.host}@{other.host}":
            with pytest.raises(ValueError, match="not in allowed_media_domains"):
                fetch(server, f"to/http:%2F%2F{target}")
        assert len(server.asked) == 2 and not other.asked


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["missing"], "answered 404"),
        (["loop"], "redirects more than 5 times"),
        (["to/data:,x"], "not http or https"),
        (["huge"], "max_media_bytes"),
        (["endless"], "max_media_bytes"),
        (["image", "image"], "image 2 .*max_media_bytes"),
    ],
)
def test_fetches_that_fail(server, paths, message):
    with pytest.raises(ValueError, match=message):
        fetch(server, *paths)


def test_a_trickle_meets_the_deadline(server):
    with pytest.raises(ValueError, match="media_fetch_timeout"):
        fetch(server, "slow", media_fetch_timeout=0.1)


def test_data_urls():
    urls = MediaUrls(MediaOptions())
    assert urls.read(data_url(b"\xff\xfe")) == urls.read(data_url(b"\xff\xfe")[:-1]) == b"\xff\xfe"
    with pytest.raises(ValueError, match="not valid base64"):
        urls.read("data:image/png;base64,A")
    with pytest.raises(ValueError, match="is not a data:"):
        urls.read("picture.png")


def test_files_are_read_only_under_the_allowed_folder(tmp_path):
    allowed, beside = tmp_path / "pictures", tmp_path / "pictures-too"
    for folder in allowed, beside:
        folder.mkdir()
        (folder / "a b.png").write_bytes(b"image")
    (allowed / "link.png").symlink_to(beside / "a b.png")
    (allowed / "large.png").write_bytes(bytes(10))
    urls = MediaUrls(MediaOptions(allowed_local_media_path=str(allowed), max_media_bytes=9))
    assert urls.read((allowed / "a b.png").as_uri()) == b"image"
    for name in "../pictures-too/a b.png", "link.png", "none.png", "", "%00":
        with pytest.raises(ValueError, match="no readable file under allowed_local_media_path"):
            urls.read(f"file://{allowed}/{name}")
    with pytest.raises(ValueError, match="max_media_bytes"):
        urls.read((allowed / "large.png").as_uri())
    with pytest.raises(ValueError, match="need allowed_local_media_path"):
        MediaUrls(MediaOptions()).read((allowed / "a b.png").as_uri())


def tone(rate, hertz=440):
    return 0.25 * np.sin(2 * np.pi * hertz * np.arange(rate) / rate)


@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3"])
@pytest.mark.parametrize("rate", [8000, 16000, 44100])
@pytest.mark.parametrize("stereo", [False, True])
def test_any_recording_becomes_mono_at_the_models_rate(format, rate, stereo):
    samples = np.stack([0 * tone(rate), 2 * tone(rate)], 1) if stereo else tone(rate)
    decoded = decode_audio(recording(samples, rate, format), 16000, 10)
    assert len(decoded) == 16000
    assert np.abs(decoded - tone(16000))[800:-800].max() < (0.02 if format == "MP3" else 1e-3)


@pytest.mark.parametrize(
    ("format", "codec", "rate", "options"),
    [
        ("webm", "libopus", 48000, {"live": "1"}),  # With no length, as a browser streams it.
        ("ipod", "aac", 44100, {}),
        ("ipod", "alac", 44100, {}),
        ("mp4", "aac", 48000, {"movflags": "frag_keyframe+empty_moov"}),  # As Safari does.
        ("adts", "aac", 16000, {}),
    ],
)
@pytest.mark.parametrize("stereo", [False, True])
def test_what_browsers_and_phones_record(format, codec, rate, options, stereo):
    channels = np.stack([0 * tone(rate), 2 * tone(rate)] if stereo else [tone(rate)])
    file = in_container(np.tile(channels, 2), rate, format, codec, **options)
    decoded = decode_audio(file, 16000, 10)
    assert 32000 <= len(decoded) <= 32000 + 2048  # An encoder adds up to two frames.
    amplitudes = np.abs(np.fft.rfft(decoded[8000:24000])) / 8000
    assert (amplitudes.argmax(), amplitudes.max()) == (440, pytest.approx(0.25, abs=0.01))
    with pytest.raises(ValueError, match="max_audio_seconds"):
        decode_audio(file, 16000, 1)
    with pytest.raises(ValueError, match=r"cannot be decoded|must have samples"):
        decode_audio(file[:40], 16000, 10)


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    (tmp_path / "own.aac").write_bytes(in_container(tone(16000)[None], 16000, "adts", "aac"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="cannot be decoded"):
        decode_audio(b"ffconcat version 1.0\nfile own.aac\n", 16000, 10)


def test_faint_speech_is_not_silence_but_faint_noise_is():
    said, rate = speech("Please open the window.")
    hiss = np.random.default_rng(0).normal(0, 2e-5, 30 * rate).astype(np.float32)
    hum = np.tile(tone(rate, 50), 30) * 1e-3
    for silence in (
        0 * hiss,
        hiss,
        hiss + hum,
        np.round(hiss * 32768) / 32768,
        hiss + 5e-4,
        hiss[:9],
        np.pad(hiss, rate),
        np.pad(np.float32([5e-4]), rate),
    ):
        assert is_silent(silence, rate)
    assert not is_silent(said * 1e-6, rate)
    hiss[: len(said)] += said * 3e-4
    assert not is_silent(hiss, rate)


def test_resampling_takes_channels_either_way_and_lets_nothing_alias():
    both = np.stack([2 * tone(48000), 2 * tone(48000, 15000)])
    for samples in both, both.T:
        assert np.abs(resampled(samples, 48000, 16000, 10) - tone(16000))[800:-800].max() < 1e-3


def test_recordings_that_are_refused():
    with pytest.raises(ValueError, match="max_audio_seconds"):
        decode_audio(recording(np.zeros(24000), 8000, "FLAC"), 16000, 2)
    with pytest.raises(ValueError, match="must have samples"):
        decode_audio(recording(np.zeros(0), 8000), 16000, 2)
    with pytest.raises(ValueError, match="send WAV, FLAC"):
        decode_audio(saved(PICTURE), 16000, 2)


def test_a_long_recording_is_split_in_its_pauses_and_loses_nothing():
    samples = np.random.default_rng(0).uniform(-1, 1, 7000).astype(np.float32)
    samples[2500:2530] = samples[5200:5230] = 0
    pieces = list(split_at_pauses(samples, longest=3000, rate=100))
    assert list(map(len, pieces)) == pytest.approx([2515, 2700, 1785], abs=12)
    assert np.array_equal(np.concatenate(pieces), samples)
