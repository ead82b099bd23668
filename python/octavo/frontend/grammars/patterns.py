"""A schema's `format` and `pattern`, as regexes that llguidance can follow."""

import re

BUILT_IN_FORMATS = frozenset(
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"]
)

_HEX = "[0-9a-fA-F]"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_IPV6 = "({})".format(
    "|".join(
        [f"({_GROUP}:){{7}}{_GROUP}", f"::({_GROUP}(:{_GROUP}){{0,6}})?", f"({_GROUP}:){{7}}:"]
        + [f"({_GROUP}:){{{n}}}(:|(:{_GROUP}){{1,{7 - n}}})" for n in range(1, 7)]
    )
)
_CIDR4, _CIDR6 = rf"{_IPV4}(/(3[0-2]|[12]?\d))?", rf"{_IPV6}(/(12[0-8]|1[01]\d|[1-9]?\d))?"
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3])(:[0-5]\d){2}(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_EMAIL = r"[\w+-]+(\.[\w+-]+)*@([0-9a-zA-Z]+(-[0-9a-zA-Z]+)*\.)+[a-zA-Z]{2,}"
_URI = r"[a-zA-Z][0-9a-zA-Z+.-]*://[\w.~:/?#@!$&'()*+,;=%-]+"
_LABEL = "[0-9a-zA-Z]([0-9a-zA-Z-]{0,60}[0-9a-zA-Z])?"
_DAYS, _HOURS = (rf"(\d+{a}(\d+M)?(\d+{b})?|\d+M(\d+{b})?|\d+{b})" for a, b in ("YD", "HS"))
_DURATION = rf"P(\d+W|{_DAYS}|{_DAYS}?T{_HOURS})"


def _uuid(version: str, variant: str = "[89abAB]") -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(last_two: str) -> str:
    digit = f"[0-9a-zA-Z{last_two}]"
    return f"({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?"


_FORMATS = {
    # Built in for JSON's values, but not for its keys or for bare text.
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,3}}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uuid": _uuid(_HEX, _HEX),
    # pydantic's, which come with no pattern.
    **{f"uuid{version}": _uuid(version) for version in "1345678"},
    **dict.fromkeys(["ipv4network", "ipv4interface"], _CIDR4),
    **dict.fromkeys(["ipv6network", "ipv6interface"], _CIDR6),
    **dict.fromkeys(["ipvanynetwork", "ipvanyinterface"], f"{_CIDR4}|{_CIDR6}"),
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "fraction": r"-?\d+(/[1-9]\d*)?",
    "multi-host-uri": _URI,
    "name-email": rf"{_EMAIL}|\w+( \w+)* <{_EMAIL}>",
}

_UNSUPPORTED = re.compile(r"\(\?<?[=!]|\\[bBZk1-9]")
_REGEX_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|.", re.DOTALL)

# llguidance cannot negate a regex. These are the negative look-aheads in zod's e-mail addresses.
_COMPLEMENTS = {r"\.": r"([^.]|$)", r".*\.\.": r"([^.]|\.[^.])*\.?$"}
_ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)


def format_pattern(name: str) -> str | None:
    """The regex for a `format`, or None if the format is unknown."""
    return f"^({_FORMATS[name]})$" if name in _FORMATS else None


def is_supported(pattern: str) -> bool:
    """Whether llguidance can follow a regex: not if it seems to look around, or to refer back."""
    return not _UNSUPPORTED.search(pattern)


def split_look_aheads(pattern: str) -> list[str]:
    """Patterns that a string must all match, one for each look-ahead at the start of this one."""
    if pattern == _ZOD_DURATION:
        return [f"^{_DURATION}$"]
    if not pattern.startswith(("^(?=", "^(?!")):
        return [pattern]
    terms, depth = [], 0  # At the top level.
    for token in _REGEX_TOKEN.finditer(pattern, 1):
        if not depth:
            terms.append(token.start())
        depth += (token[0] == "(") - (token[0] == ")")
    if any(pattern[start] == "|" for start in terms):
        return [pattern]
    patterns = []
    for start, end in zip(terms, [*terms[1:], len(pattern)], strict=True):
        kind, inside = pattern[start : start + 3], pattern[start + 3 : end - 1]
        if kind == "(?=":
            patterns.append(f"^({inside})")
        elif kind == "(?!" and inside in _COMPLEMENTS:
            patterns.append(f"^{_COMPLEMENTS[inside]}")
        else:
            return [*patterns, f"^{pattern[start:]}"]
    return patterns
