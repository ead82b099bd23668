from tests.packaging.surface import SNAPSHOT, describe, surface


def test_nothing_public_was_removed():
    removed = sorted(set(SNAPSHOT.read_text().splitlines()) - surface())
    assert not removed, "users rely on these; if they must go, run `make snapshot`"


def test_what_counts_as_a_removal():
    def lost(new):
        return set(describe("f", lambda a, b=1: 0)) - set(describe("f", new))

    assert not lost(lambda a, b=2, c=3: 0)
    assert lost(lambda a, b: 0) == {"f(b?)"}
    assert lost(lambda a, c=0, b=1: 0) == {"f(1: b)"}
    assert "f(b=)" in lost(lambda a: 0)
