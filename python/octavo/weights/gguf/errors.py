"""The errors of GGUF files."""


class GgufError(Exception):
    """A GGUF file cannot be used. The message is one line: which file, why, and what to do."""


def cut_off(path: object, where: str) -> GgufError:
    return GgufError(f"{path} is cut off {where}. Delete it and download it again.")


def damaged(path: object, cause: object) -> GgufError:
    return GgufError(f"{path} is damaged ({cause}). Delete it and download it again.")
