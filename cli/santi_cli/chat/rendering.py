"""Render text with ANSI styles. Every control character in the text itself is escaped."""

import io
import re

from rich.console import Console, RenderableType
from rich.markdown import Markdown
from rich.segment import Segment, Segments
from rich.text import Text

from santi_contract.escaping import escape_control_characters

_MAX_DRAFT_CHARS = 4000
_FENCE = re.compile(r"^ {0,3}(?:```|~~~).*", re.MULTILINE)


def render_markdown(text: str, columns: int) -> str:
    """Render `text` with ANSI styles. Escape sequences in `text` are escaped."""
    document = Markdown(escape_control_characters(text), code_theme="ansi_dark", hyperlinks=False)
    # rich drops HTML, which would lose text such as `List<String>`.
    for block in document.parsed:
        if block.type == "html_block":
            block.type = "code_block"
        for inline in block.children or ():
            if inline.type == "html_inline":
                inline.type = "text"
    return render_ansi(document, columns)


def render_draft_tail(text: str, columns: int, row_count: int) -> str:
    """Render the last `row_count` rows of a draft, parsing at most `_MAX_DRAFT_CHARS` of it."""
    if (start_index := len(text) - _MAX_DRAFT_CHARS) > 0:
        start_index = text.find("\n", start_index, -_MAX_DRAFT_CHARS // 2) + 1 or start_index
        fences = _FENCE.findall(text, 0, start_index)
        text = (fences[-1] + "\n" if len(fences) % 2 else "") + text[start_index:]
    return "\n".join(render_markdown(text, columns).splitlines()[-row_count:])


def render_styled_text(text: str, style: str, columns: int) -> str:
    return render_ansi(Text(escape_control_characters(text), style=style), columns)


def render_ansi(renderable: RenderableType, columns: int) -> str:
    sink = io.StringIO()
    console = Console(file=sink, width=columns, force_terminal=True, color_system="standard")
    # Escape again, because a Markdown entity can encode a control character.
    segments = (
        Segment(escape_control_characters(s.text), s.style) for s in console.render(renderable)
    )
    console.print(Segments(segments), end="")
    return sink.getvalue()
