"""Files for models: decoding, paging, searching and editing text, and keeping tools inside one folder."""

from treadle.files.decoding import decode_text, encode_like
from treadle.files.diffs import diff_texts
from treadle.files.editing import replace_text, with_line_ends_of
from treadle.files.folder import Folder
from treadle.files.paging import cap_lines, cut_text, read_page
from treadle.files.searching import search_texts

__all__ = [
    "Folder",
    "cap_lines",
    "cut_text",
    "decode_text",
    "diff_texts",
    "encode_like",
    "read_page",
    "replace_text",
    "search_texts",
    "with_line_ends_of",
]
