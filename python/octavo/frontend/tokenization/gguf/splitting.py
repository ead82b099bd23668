"""How byte-level BPE splits a text into words. A GGUF file has only a name for that, `pre`."""

from typing import NamedTuple


class Splitting(NamedTuple):
    """Each pattern in turn cuts the pieces further: into its matches, and what lies between."""

    patterns: tuple[str, ...]
    whole_words: bool = False
    """Whether a word that is a token is taken as it is, whatever the merges would make of it."""
    adds_bos: bool = False
    """Whether a text starts with the BOS token, if the file does not say."""


_ENDINGS = r"'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_EAST_ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff&&\\S]+"
# llama.cpp knows the case of ASCII letters only.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"


def _like_gpt4(digits: str, letters: str = r"\p{L}") -> tuple[str]:
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return (rf"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}|{others}|{_SPACES}",)


def _by_case(digits: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_THREE_DIGITS = _like_gpt4(r"\p{N}{1,3}")
_GPT4O = _by_case(r"\p{N}{1,3}", f"(?:{_ENDINGS})?")
_BY_NAMES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais gigachat mellum modern-bert roberta-bpe exaone4 trillion a.x-4.0 "
    "granite-docling jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": Splitting(
        (_GPT2,)
    ),
    "starcoder refact command-r smollm codeshell exaone minerva-7b mellum2": Splitting(
        (r"\p{N}", _GPT2)
    ),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 lfm2 midm-2.0 jina-v5-nano": Splitting(
        _THREE_DIGITS, whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Splitting(_THREE_DIGITS),
    "glm4 glm5": Splitting(_THREE_DIGITS, whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan solar-open kormo f2llmv2 grok-2": Splitting(
        _like_gpt4(r"\p{N}")
    ),
    "qwen35": Splitting(_like_gpt4(r"\p{N}", r"\p{L}\p{M}")),
    "minicpm5": Splitting((r"\p{N}{1,3}", *_like_gpt4(r"\p{N}+")), whole_words=True),
    "tekken pixtral": Splitting(_by_case(r"\p{N}"), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2": Splitting(_GPT4O),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, r"\p{N}")),
    "deepseek-llm": Splitting(
        (
            r"[\r\n]",
            r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10d0}-\x{10ff}\x{1d400}-\x{1d7ff}]]+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
            r"\s+\z",
            _EAST_ASIAN,
            r"\p{N}+",
        )
    ),
    "deepseek-v3 hunyuan-dense joyai-llm": Splitting(
        (
            r"\p{N}{1,3}",
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
        )
    ),
}
SPLITTINGS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
