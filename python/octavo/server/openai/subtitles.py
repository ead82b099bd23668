"""A transcript's segments as subtitles."""

from html import escape

from octavo.frontend.outputs.transcripts import Segment


def srt(segments: list[Segment]) -> str:
    return "".join(
        f"{number}\n{_times(each, ',')}\n{_line(each).replace('-->', '→')}\n\n"
        for number, each in enumerate(segments, 1)
    )


def vtt(segments: list[Segment]) -> str:
    cues = (f"{_times(each, '.')}\n{escape(_line(each), quote=False)}\n\n" for each in segments)
    return "WEBVTT\n\n" + "".join(cues)


def _line(segment: Segment) -> str:
    """The text on one line, since a blank line would end its cue."""
    return " ".join(segment.text.split())


def _times(segment: Segment, point: str) -> str:
    def clock(time: float) -> str:
        seconds, milliseconds = divmod(round(time * 1000), 1000)
        minutes, seconds = divmod(seconds, 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}{point}{milliseconds:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
