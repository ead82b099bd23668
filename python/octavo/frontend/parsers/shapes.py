"""A JSON schema taken apart into shapes: schemas with no references, unions or intersections."""

import json
from typing import Any, NoReturn

from octavo.frontend.grammars import schemas
from octavo.frontend.grammars.lark import check_size
from octavo.frontend.grammars.schemas import ANNOTATIONS, References, Schema, Unenforceable
from octavo.frontend.parsers.typed_values import own_types, type_of

_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
_STEPS_PER_CHARACTER = 16
_NEVER_ENFORCED = "not", "if", "$dynamicRef"
_UNENFORCED = {
    "string": (),
    "array": ("contains", "uniqueItems", "additionalItems", "unevaluatedItems"),
    "object": (
        *("minProperties", "maxProperties", "patternProperties", "propertyNames"),
        *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    ),
}


class Shapes:
    """The schema of a function's arguments. If `strict`, what cannot be enforced is refused."""

    def __init__(self, schema: Schema, strict: bool) -> None:
        text = json.dumps(schemas.closed(schema), allow_nan=False)
        check_size(len(text))
        self.root = schemas.enforceable(text, lenient=not strict)
        self.strict = strict
        self._references = References(self.root, _STEPS_PER_CHARACTER * len(text) + 1000)

    def of(self, schema: Any, roughly: bool = False) -> list[Schema]:
        """The shapes of which a value must have one. A shape's further patterns are its `allOf`.

        If `roughly`, they are good only for their types, and nothing is refused.
        """
        self._references.count(1)
        if not isinstance(schema, dict):
            return [{}] if schema else []
        if "oneOf" in schema and not roughly:
            self._pass_over("oneOf, as a value may fit two of its branches")
        unions = [schema[key] for key in ("anyOf", "oneOf") if key in schema]
        unions += [[each] for each in schema.get("allOf", ())]
        unions += [[self._references.target(schema["$ref"])]] if "$ref" in schema else []
        shapes = [{key: schema[key] for key in schema if key not in _COMBINING | ANNOTATIONS}]
        for union in unions:
            others = [shape for each in union for shape in self.of(each, roughly)]
            self._references.count(len(shapes) * len(others))
            both = (self._both(one, other, roughly) for one in shapes for other in others)
            shapes = [each for each in both if each is not None]
        return shapes

    def listed(self, shape: Schema) -> list[Any] | None:
        """The values that a shape lists, if it does."""
        values = [shape["const"]] if "const" in shape else shape.get("enum")
        types = own_types({"type": shape.get("type")})
        return None if values is None else [each for each in values if type_of(each) in types]

    def check(self, shape: Schema, kind: str) -> None:
        """Refuse the keywords that only llguidance's JSON can follow, or not even that."""
        for keyword in *_NEVER_ENFORCED, *_UNENFORCED[kind]:
            if keyword in shape:
                self._pass_over(keyword)

    def standalone(self, schema: Any) -> Schema:
        """A part of the root, with a copy of all that it refers to."""
        part = json.loads(json.dumps(schema))
        part = {key: part[key] for key in part if key not in {*ANNOTATIONS, "$defs", "definitions"}}
        names: dict[str, str] = {}
        definitions, unread = {}, [part]
        while unread:
            for each in list(schemas.subschemas(unread.pop())):
                if (reference := each.get("$ref")) is None:
                    continue
                if reference not in names:
                    name = names[reference] = str(len(names))
                    target = json.dumps(self._references.target(reference))
                    self._references.count(len(target) // 8)
                    definitions[name] = json.loads(target)
                    unread.append(definitions[name])
                each["$ref"] = f"#/$defs/{names[reference]}"
        return part | ({"$defs": definitions} if definitions else {})

    def refuse(self, reason: str) -> NoReturn:
        raise Unenforceable(reason)

    def _pass_over(self, what: str) -> None:
        if self.strict:
            self.refuse(f"this model's format of calls cannot follow {what}; drop that, or strict")

    def _both(self, one: Schema, other: Schema, roughly: bool) -> Schema | None:
        """The shape of the values that have both. None if their types differ."""
        if not (types := own_types(one) & own_types(other)):
            return None
        both = other | one
        for key in sorted(one.keys() & other.keys()):
            if key == "type":
                both[key] = sorted(types)
            elif key in ("required", "allOf"):
                both[key] = one[key] + other[key]
            elif key != "pattern" and one[key] != other[key] and not roughly:
                self._pass_over(f"two schemas that both set {key}")
        if "pattern" in one and "pattern" in other:
            both["allOf"] = [*both.get("allOf", ()), {"pattern": other["pattern"]}]
        return both
