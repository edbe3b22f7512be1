"""Generates pairs of valid Avro schemas that differ a little, as two versions of one do."""

import random
from typing import Any

PRIMITIVES = {
    "null": None,
    "boolean": True,
    "int": 1,
    "long": 1,
    "float": 1.5,
    "double": 1.5,
    "bytes": "",
    "string": "",
}
MAX_DEPTH = 3
CHANGE_RATE = 0.03


class _Generator:
    """Two generators with one `seed` make the same schema, but for the choices that `noise` changes."""

    def __init__(self, seed: int, noise: int) -> None:
        self._seed, self._noise = seed, random.Random(noise)

    def _choose(self, place: str, options: Any) -> Any:
        is_changed = self._noise.random() < CHANGE_RATE
        return (self._noise if is_changed else random.Random(f"{self._seed} {place}")).choice(options)

    def _named(self, kind: str, place: str) -> dict[str, Any]:
        names = [f"{space}.{place}{ending}" for space in "ab" for ending in ("", "x")]
        name = self._choose(place + " name", names)
        aliases = [it for it in names if it != name and self._choose(it + " alias", [False, True])]
        return {"type": kind, "name": name, "aliases": aliases}

    def schema(self, place: str, depth: int, records: list[str], in_union: bool = False) -> tuple[Any, Any]:
        """A schema, and a default that fits it."""
        kinds = ["primitive", "primitive", "enum", "fixed", "logical"]
        kinds += ["record", "record", "array", "map"] + ["union"] * (not in_union) * 2 if depth < MAX_DEPTH else []
        match self._choose(place, kinds) if depth else "record":
            case "enum":
                symbols = ["A", *(it for it in "BCD" if self._choose(f"{place} {it}", [False, True]))]
                default = self._choose(place + " default", [{}, {"default": "A"}])
                return self._named("enum", place) | {"symbols": symbols} | default, "A"
            case "fixed":
                size = self._choose(place + " size", [1, 2])
                return self._named("fixed", place) | {"size": size}, "a" * size
            case "logical":
                kind, logical = self._choose(place + " logical", [("int", "date"), ("long", "timestamp-millis")])
                return {"type": kind, "logicalType": logical}, 1
            case "array":
                is_recursive = self._choose(place + " recursive", [False, False, True])
                items = records[-1] if is_recursive else self.schema(place + "i", depth + 1, records)[0]
                return {"type": "array", "items": items}, []
            case "map":
                return {"type": "map", "values": self.schema(place + "v", depth + 1, records)[0]}, {}
            case "union":
                return self._union(place, depth, records)
            case "record":
                return self._record(place, depth, records)
            case _:
                return self._choose(place + " primitive", list(PRIMITIVES.items()))

    def _union(self, place: str, depth: int, records: list[str]) -> tuple[Any, Any]:
        count = self._choose(place + " count", [1, 2, 3, 4])
        branches = [self.schema(f"{place}u{it}", depth + 1, records, in_union=True) for it in range(count)]
        distinct = {it if isinstance(it, str) else it.get("name", it["type"]): (it, value) for it, value in branches}
        return [it for it, _ in distinct.values()], next(iter(distinct.values()))[1]

    def _record(self, place: str, depth: int, records: list[str]) -> tuple[Any, Any]:
        record, value = self._named("record", place) | {"fields": []}, {}
        for letter in "pqr":
            if self._choose(place + letter + " present", [True, True, False]):
                name, other = self._choose(place + letter + " field", [(letter, letter * 2), (letter * 2, letter)])
                kind, value[name] = self.schema(place + letter, depth + 1, [*records, record["name"]])
                default = self._choose(place + letter + " has default", [{}, {"default": value[name]}])
                aliases = self._choose(place + letter + " aliases", [[], [other]])
                record["fields"].append({"name": name, "type": kind, "aliases": aliases} | default)
        return record, value


def avro_pair(seed: int) -> list[Any]:
    return [_Generator(seed, 2 * seed + side).schema("T", 0, [])[0] for side in (0, 1)]
