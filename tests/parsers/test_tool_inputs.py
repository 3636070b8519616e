"""Properties of what tools read: files, images, terminal output, skills and structured answers."""

import base64
import contextlib
import difflib
import io
import json
import random

import pytest
import trio
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from santi.context.front_matter import parse_front_matter
from santi.files import images
from santi.security.secrets import Secrets
from santi.tools import schema_validator
from santi.tools.files.editing import plan_edit
from santi.tools.files.reading import read_content
from santi.tools.protocol import ToolError
from santi.tools.terminal import TerminalFilter
from tests.support.fuzzing import CHUNK_SIZES, build_text_strategy, fuzz, split_into_chunks

SECRET = "QWERTY-ZXCV"
SECRETS = Secrets()
SECRETS.add(SECRET)
EDIT_FRAGMENTS = ("a", "a", "é", "\n", "\r\n", "\r")


def normalize_newlines(text):
    return text.replace("\r\n", "\n")


@fuzz
@given(
    build_text_strategy(*EDIT_FRAGMENTS, max_size=12),
    build_text_strategy(*EDIT_FRAGMENTS, max_size=2).filter(bool),
    st.booleans(),
)
def test_edit_agrees_with_str_replace(content, old, replace_all):
    text, pattern = normalize_newlines(content), normalize_newlines(old)
    match_count = sum(text.startswith(pattern, index) for index in range(len(text)))
    if match_count == 0 or (match_count > 1 and not replace_all):
        with pytest.raises(ToolError, match="matches" if match_count else "not found"):
            plan_edit(content.encode(), old, "X", SECRETS, replace_all=replace_all)
        return
    change = plan_edit(content.encode(), old, "X", SECRETS, replace_all=replace_all)
    assert normalize_newlines(change.content.decode()) == text.replace(pattern, "X")


def test_nearest_lines_compare_few_candidates(monkeypatch):
    generator, ratios, compute_ratio = random.Random(1), [], difflib.SequenceMatcher.ratio
    rows = [",".join(generator.choices("01", k=20)) for _ in range(500)]

    def record_ratio(matcher):
        ratios.append(compute_ratio(matcher))
        return ratios[-1]

    monkeypatch.setattr(difflib.SequenceMatcher, "ratio", record_ratio)
    with pytest.raises(ToolError, match=f"\n301\t{rows[300]}\n"):
        plan_edit("\n".join(rows).encode(), f"{rows[300]},2", "", SECRETS, replace_all=False)
    assert 0 < len(ratios) <= 16


@fuzz
@given(
    build_text_strategy(SECRET, "a" * 37, "é", "\n", "\r\n", "\udcff", "b" * 4500, max_size=12),
    st.integers(1, 3),
    st.integers(200, 300),
)
def test_read_and_edit_show_no_part_of_a_secret(tmp_path, content, start_line, limit_bytes):
    data, outputs = f"start{content}\n\n\n".encode(errors="surrogateescape"), []
    (tmp_path / "file").write_bytes(data)
    with (tmp_path / "file").open("rb") as file:
        outputs.append(read_content(file, start_line, None, limit_bytes, SECRETS))
    assert len(outputs[0].encode()) <= limit_bytes
    for old in ("start", "stars", "\n", "TY"):
        try:
            outputs.append(plan_edit(data, old, "x", SECRETS, replace_all=False).summary)
        except ToolError as error:
            outputs.append(str(error))
    assert not set("".join(outputs)) & set("QWYZXV")


@fuzz
@given(
    st.sampled_from(["PNG", "JPEG", "GIF", "WEBP"]),
    st.sampled_from(["1", "L", "P", "RGB", "RGBA", "LA", "CMYK", "I;16"]),
    st.lists(st.tuples(st.integers(4, 999), st.integers(0, 255)), max_size=3),
)
def test_image_is_converted_or_rejected(format_name, mode, mutations):
    buffer, original = io.BytesIO(), Image.new(mode, (9, 5))
    try:
        original.save(buffer, format_name)
    except OSError:  # The format does not support `mode`.
        original.convert("RGB").save(buffer, format_name)
    data = bytearray(buffer.getvalue())
    for offset, value in mutations:
        data[offset % len(data)] = value
    with contextlib.suppress(images.UnusableImageError if mutations else ()):
        part = trio.run(images.scale_image, bytes(data))
        with Image.open(io.BytesIO(base64.b64decode(part.data_base64))) as image:
            assert image.get_format_mimetype() == part.mime_type
            assert max(image.size) <= images.MAX_OUTPUT_SIDE_PIXELS
            assert mutations or image.size == original.size


async def render_chunks(chunks):
    terminal = TerminalFilter(SECRETS)
    rendered = [await terminal.feed(chunk) for chunk in chunks]
    return b"".join(rendered) + await terminal.feed(b"", final=True)


@fuzz
@given(
    build_text_strategy(
        *(
            "\x1b[",
            "\x1b]",
            "\x1b",
            "\x1b\\",
            "\x1b[A",
            "\x1b[K",
            "\x1b[2D",
            "\a",
            "\b",
            "\r",
            "\n",
        ),
        *("\n", "1", "m", "J", "é", "\udcc3", "ab", SECRET[:6], SECRET[6:]),
        max_size=14,
    ),
    CHUNK_SIZES,
)
def test_terminal_output_is_independent_of_chunking(printed, chunk_sizes):
    data = printed.encode(errors="surrogateescape")
    rendered = trio.run(render_chunks, split_into_chunks(data, chunk_sizes))
    assert rendered == trio.run(render_chunks, [data])
    assert not set(rendered) & set(b"\x1b\r\b\a")
    assert SECRET.encode() not in rendered


FIELD = build_text_strategy("a", " ", ": ", " #", "'", '"', "\n", "---", "é", "[", "&x", "1", "\\")


@fuzz
@given(FIELD, FIELD, st.sampled_from([None, "'", '"', "|", ">"]))
def test_front_matter_round_trips(name, description, style):
    fields = {"name": name, "description": description}
    source = yaml.safe_dump(fields | {"metadata": {"name": "other"}}, default_style=style, width=20)
    expected = {key: " ".join(value.split()) for key, value in fields.items()}
    assert parse_front_matter(f"---\n{source}---\nname: body") == expected


LEAF_SCHEMA = st.sampled_from(
    [True, {"type": "integer"}, {"$ref": "#"}, {"$ref": "#/$defs/a"}, {"$ref": "#/unknown"}]
)


def extend_schema(children):
    return st.fixed_dictionaries(
        {},
        optional={
            **dict.fromkeys(("not", "items", "if", "unknown"), children),
            "anyOf": st.lists(children, min_size=1, max_size=2),
            "$defs": st.fixed_dictionaries({"a": children}),
        },
    )


@fuzz
@given(extend_schema(st.recursive(LEAF_SCHEMA, extend_schema, max_leaves=3)))
def test_accepted_response_schema_can_validate_any_answer(schema):
    if not schema_validator.list_errors(schema, None):
        for answer in (1, "a", [[1], {}]):
            errors = schema_validator.list_errors(schema, json.dumps(answer))
            assert all(error.startswith("$") for error in errors)
