"""Names as people type them."""

import re
import unicodedata


def name_key(name: object) -> str:
    """Typed names match whatever their case and spacing."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", str(name))).strip().casefold()
