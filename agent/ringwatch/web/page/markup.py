"""Builds HTML in which a string is always text. Only `tag` makes markup."""

from collections.abc import Iterable
from html import escape
from typing import TypeAlias

VOID = frozenset({"link", "meta"})


class Html:
    """Not a str, so that formatting or joining cannot pass text off as markup."""

    __slots__ = ("source",)

    def __init__(self, source: str) -> None:
        self.source = source


Content: TypeAlias = "Html | str | Iterable[Content] | None"


def tag(element: str, /, *content: Content, **attributes: str | None) -> Html:
    """`class_` stands for class, and `aria_label` for aria-label. None leaves a thing out."""
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{escape(value)}"'
        for name, value in attributes.items()
        if value is not None
    )
    end = "" if element in VOID else f"</{element}>"
    return Html(f"<{element}{written}>{_source(content)}{end}")


def _source(content: Content) -> str:
    if isinstance(content, Html):
        return content.source
    if isinstance(content, str):
        return escape(content, quote=False)
    return "".join(map(_source, content or ()))
