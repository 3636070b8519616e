"""A child's permissions are the intersection of its own and its owner's."""

from pathlib import Path

from msgspec.structs import replace

from santi.sandbox.permissions import Permissions, _intersect_permissions


def test_intersection_keeps_the_narrower_value_of_each_field():
    owner = Permissions("isolated", ("/r",), ("/w/a", "/x"), ("shell", "git__*"))
    child = Permissions(
        "workspace", (), ("/w", "/r/b", "/xy"), ("*_log", "git__a", "s*"), Path("/p")
    )
    expected = Permissions("isolated", ("/r/b", "/w/a"), ("/w/a",), ("git__a", "shell"))
    narrowed_paths = frozenset({("/r/b", "/r"), ("/w/a", "/w")})
    assert _intersect_permissions(child, owner) == replace(expected, narrowed_paths=narrowed_paths)


def test_an_unconfined_soul_neither_widens_nor_narrows_the_other():
    confined = Permissions("workspace", ("/w",), ("/w",), ("shell",))
    assert _intersect_permissions(Permissions("off"), confined) == confined
    assert _intersect_permissions(confined, Permissions("off")) == confined
