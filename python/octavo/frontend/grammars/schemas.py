"""JSON schemas, rewritten into the keywords that llguidance has.

pydantic and zod write many that it lacks. A rewritten schema may allow fewer values, and never
more, but for a `format` that we do not know, which JSON Schema makes a mere annotation. Whatever
cannot be rewritten so is left in place, for llguidance to refuse by name.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import permutations
from typing import Any
from urllib.parse import unquote

from octavo.frontend.grammars.patterns import (
    BUILT_IN_FORMATS,
    format_pattern,
    is_supported,
    split_look_aheads,
)

Schema = dict[str, Any]

_MAX_SET_VALUES = 5  # These make 326 lists.
_STEPS_PER_CHARACTER = 16
_LARGEST_BOUND = 10**18  # llguidance's have 64 bits.

# The keywords whose values are schemas: by name, or one or several in a row.
_NAMED_SCHEMAS = "properties", "patternProperties", "$defs", "definitions"
_PLAIN_SCHEMAS = "items", "prefixItems", "additionalProperties", "anyOf", "oneOf"
ANNOTATIONS = {
    "title",
    "description",
    "default",
    "examples",
    "$comment",
    "$id",
    "id",
    "deprecated",
}


class Unenforceable(Exception):
    """A schema that no grammar of a sensible size can follow."""


def closed(schema: Any) -> Any:
    """The schema, with no keys allowed in an object but those that it lists."""
    if isinstance(schema, list):
        return list(map(closed, schema))
    if not isinstance(schema, dict):
        return schema
    result = schema | {key: closed(schema[key]) for key in _PLAIN_SCHEMAS if key in schema}
    for key in _NAMED_SCHEMAS:
        if isinstance(schema.get(key), dict):
            result[key] = {name: closed(each) for name, each in schema[key].items()}
    combined = schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}  # Those may list more keys.
    if schema.keys() & {"properties", "patternProperties"} and not combined:
        result.setdefault("additionalProperties", False)
    return result


def enforceable(text: str, lenient: bool) -> Schema:
    """The schema in a JSON text, rewritten. If `lenient`, sets and patterns may go unenforced."""
    root = json.loads(text)
    references = References(root, _STEPS_PER_CHARACTER * len(text))
    for schema in list(subschemas(root)):
        # Beside a `$ref`, llguidance takes these for constraints, and then cannot recurse.
        schema.pop("discriminator", None)
        schema.pop("deprecated", None)
        _rewrite_not(schema)
        _rewrite_bounds(schema)
        _rewrite_decimal(schema)
        _rewrite_property_names(schema, references)
        _rewrite_unique_items(schema, references, lenient)
        if "/oneOf/" not in text:  # Or a `$ref` would lose its target.
            _rewrite_one_of(schema, references)
    for schema in list(subschemas(root)):  # Last, as the others read these keywords.
        _rewrite_string(schema, lenient)
    return root


def subschemas(schema: Any) -> Iterator[Schema]:
    """A schema, and each one within it."""
    if isinstance(schema, list):
        for each in schema:
            yield from subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in _NAMED_SCHEMAS and isinstance(value, dict):
                yield from subschemas(list(value.values()))
            elif key in (*_PLAIN_SCHEMAS, "allOf", "additionalItems"):
                yield from subschemas(value)


class References:
    """Looks through `$ref`s and unions. They can multiply a small schema, so steps are counted."""

    def __init__(self, root: Schema, steps: int) -> None:
        self._root = root
        self._steps_left = steps

    def count(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise Unenforceable("its unions and references multiply too much; simplify it")

    def alternatives(self, schema: Any, within: tuple[str, ...] = ()) -> Iterator[Schema]:
        """Schemas that between them allow all that this one does, and perhaps more."""
        self.count(1)
        if not isinstance(schema, dict):
            yield from [{}] if schema else []
        elif (reference := schema.get("$ref")) and reference not in within:
            yield from self.alternatives(self.target(reference), (*within, reference))
        elif branches := schema.get("anyOf") or schema.get("oneOf"):
            for branch in branches:
                yield from self.alternatives(branch, within)
        else:
            self.count(_size(schema))
            yield schema

    def exact_alternatives(self, schema: Any) -> list[Schema] | None:
        """Like `alternatives`, but None if a keyword beside a `$ref` or `anyOf` narrows them."""
        self.count(1)
        if not isinstance(schema, dict):
            return [{}] if schema else []
        keywords = schema.keys() - ANNOTATIONS
        if not keywords & {"$ref", "anyOf"}:
            self.count(_size(schema))
            return [schema]
        if len(keywords) > 1:
            return None
        branches = schema.get("anyOf") or [self.target(schema["$ref"])]
        found = [self.exact_alternatives(branch) for branch in branches]
        return None if None in found else [each for some in found for each in some or ()]

    def values(self, schema: Any) -> list[Any] | None:
        """Each value that a schema may allow, or None if it does not list them."""
        values = []
        for each in self.alternatives(schema):
            if (listed := _listed(each)) is None:
                return None
            values += listed
        return list({_identity(value): value for value in values}.values())

    def target(self, reference: str) -> Any:
        """The schema that a `$ref` refers to."""
        if reference != "#" and not reference.startswith("#/"):
            return {"$ref": reference}
        target: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            try:
                target = target[int(key) if isinstance(target, list) else key]
            except LookupError:
                raise Unenforceable(f"{reference} refers to nothing") from None
        return target


def _listed(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    of_type = {"boolean": [False, True], "null": [None]}.get(str(schema.get("type")))
    return schema.get("enum", of_type)


def _size(schema: Schema) -> int:
    """The steps to count for the values or the pattern that may be copied out of a schema."""
    return len(str(_listed(schema) or schema.get("pattern"))) // 8


def _identity(value: Any) -> str:
    """A key that is the same for two values that JSON Schema takes for equal."""
    return json.dumps(json.loads(json.dumps(value), parse_int=float), sort_keys=True)


def _also(schema: Schema, other: Schema | bool) -> None:
    """Add a constraint to a schema. Nothing in it moves, since a `$ref` may point there."""
    schema["allOf"] = [*schema.get("allOf", ()), other]


def _rewrite_not(schema: Schema) -> None:
    if schema.get("not") in ({}, True):
        del schema["not"]
        _also(schema, False)


def _rewrite_bounds(schema: Schema) -> None:
    """Clamp bounds beyond 64 bits, which only state a type's range, as in zod's float32."""
    for sign, keywords in (
        (-1, ("minimum", "exclusiveMinimum")),
        (1, ("maximum", "exclusiveMaximum")),
    ):
        for keyword in keywords:
            if isinstance(bound := schema.get(keyword), int | float) and bound * sign > 2**63:
                schema[keyword] = sign * _LARGEST_BOUND


def _rewrite_decimal(schema: Schema) -> None:
    """Allow only a number for pydantic's Decimal, which may also be a string that spells one."""
    match schema.get("anyOf"):
        case [{"type": "number"}, {"type": "string", "pattern": str(pattern)}, *_] if (
            pattern.startswith("^(?!^[-+.]*$)")
        ):
            schema["anyOf"][1] = False


def _rewrite_string(schema: Schema, lenient: bool) -> None:
    name = schema.get("format")
    if isinstance(name, str) and name not in BUILT_IN_FORMATS:
        del schema["format"]
        if pattern := format_pattern(name):
            schema.setdefault("pattern", pattern)
    if isinstance(pattern := schema.get("pattern"), str) and not is_supported(pattern):
        del schema["pattern"]
        for each in split_look_aheads(pattern):
            if is_supported(each) or not lenient:
                _also(schema, {"pattern": each})


def _rewrite_property_names(schema: Schema, references: References) -> None:
    if "propertyNames" not in schema:
        return
    if (kinds := references.exact_alternatives(schema["propertyNames"])) is None:
        return
    patterns = [_key_pattern(kind) for kind in kinds]
    if None in patterns:
        return
    del schema["propertyNames"]
    if "" in patterns:
        return
    counted = schema.keys() & {"minProperties", "maxProperties"}  # Not among optional `properties`.
    if all(_listed(kind) is not None for kind in kinds) and not counted:
        keys = {"properties": {name: True for kind in kinds for name in _key_names(kind)}}
    else:
        keys = {"patternProperties": {"|".join(f"({each})" for each in patterns): True}}
    _also(schema, keys | {"additionalProperties": False})


def _key_names(schema: Schema) -> list[str]:
    """The listed keys as strings. pydantic lists an `IntEnum`'s numbers, and reads their digits."""
    return [each if isinstance(each, str) else json.dumps(each) for each in _listed(schema) or ()]


def _key_pattern(schema: Schema) -> str | None:
    """A regex for the keys: empty for any key, and None if no one regex will do."""
    keywords = schema.keys() - ANNOTATIONS - {"type", "format"}
    if keywords in ({"const"}, {"enum"}):
        return f"^({'|'.join(map(_escaped, _key_names(schema)))})$"
    if keywords == {"pattern"}:
        return schema["pattern"]
    if pattern := format_pattern(schema.get("format", "")):
        return None if keywords - {"minLength"} or schema.get("minLength", 0) > 1 else pattern
    if keywords - {"minLength", "maxLength"} or schema.get("format") in BUILT_IN_FORMATS:
        return None
    return (
        f"^(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}$"
        if keywords
        else ""
    )


def _escaped(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def _rewrite_unique_items(schema: Schema, references: References, lenient: bool) -> None:
    """List every value of a small set, since a grammar cannot remember which items it has had."""
    if not schema.pop("uniqueItems", False) or schema.get("maxItems", 2) < 2:
        return
    values = None if "prefixItems" in schema else references.values(schema.get("items", True))
    if values is not None and len(values) <= _MAX_SET_VALUES:
        sets = [each for size in range(len(values) + 1) for each in permutations(values, size)]
        references.count(len(sets) * len(json.dumps(values)) // 32)
        _also(schema, {"enum": sets})
    elif not lenient:
        raise Unenforceable(
            f"uniqueItems needs an enum of at most {_MAX_SET_VALUES} items; make the set a list"
        )


def _rewrite_one_of(schema: Schema, references: References) -> None:
    """Turn `oneOf` into `anyOf` if no value can fit two branches, as in a union with a tag."""
    if "oneOf" not in schema or "anyOf" in schema:
        return
    by_type = defaultdict(list)
    for each in references.alternatives({"oneOf": schema["oneOf"]}):
        if not isinstance(kind := each.get("type"), str):
            return
        by_type["number" if kind == "integer" else kind].append(each)
    tags = _tags(by_type.pop("object", []), references)
    if tags is None or any(len(alike) > 1 for alike in by_type.values()):
        return
    for branch, tag in tags:  # pydantic leaves out one with a default, and yet needs it.
        if tag not in branch.setdefault("required", []):
            branch["required"].append(tag)
    schema["anyOf"] = schema.pop("oneOf")


def _tags(objects: list[Schema], references: References) -> list[tuple[Schema, str]] | None:
    """Each object with the keys whose values tell it from the others. None if there are none."""
    if len(objects) < 2:
        return []
    for key in objects[0].get("properties", ()):
        groups = defaultdict(list)
        for each in objects:
            values = references.values(each.get("properties", {}).get(key, True))
            groups[frozenset(map(_identity, values or ()))].append(each)
        apart = sum(map(len, groups)) == len(frozenset().union(*groups))
        if len(groups) > 1 and all(groups) and apart:
            tags = [(each, key) for each in objects]
            for group in groups.values():
                if (inner := _tags(group, references)) is None:
                    return None
                tags += inner
            return tags
    return None
