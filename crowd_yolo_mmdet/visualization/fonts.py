"""The font that HTML reports embed."""

import io

from noto_cjk_sans_jp_regular import FONT_PATH

_FIRST_CJK_CHARACTER = "\u2e80"


def subset_font(text: str) -> bytes:
    """The CJK glyphs of `text` as a font, for viewers that have none installed. Empty if there are no such glyphs."""
    code_points = {ord(character) for character in text if character >= _FIRST_CJK_CHARACTER}
    if not code_points:
        return b""
    from fontTools import subset
    from fontTools.ttLib import TTFont

    subsetter = subset.Subsetter(subset.Options(layout_features=[], drop_tables=["GSUB", "GPOS", "BASE", "DSIG"]))
    subsetter.populate(unicodes=code_points)
    buffer = io.BytesIO()
    with TTFont(FONT_PATH) as font:
        subsetter.subset(font)
        font.save(buffer)
    return buffer.getvalue()
