"""Fills the site's reference of settings from their declarations."""

from typing import Any

from art_flat.settings.run import reference


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace("<!-- settings -->", reference())
