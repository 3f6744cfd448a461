"""Files for models: decoding, paging and searching text, and keeping tools inside one folder."""

from treadle.files.decoding import decode_text
from treadle.files.folder import Folder
from treadle.files.paging import cap_lines, cut_text, read_page
from treadle.files.searching import search_texts

__all__ = ["Folder", "cap_lines", "cut_text", "decode_text", "read_page", "search_texts"]
