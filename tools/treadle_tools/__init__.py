"""Ready-made tools. Each can be given to an agent, or called as a function."""

from treadle import Folder
from treadle_tools.calculator import calculate
from treadle_tools.clock import current_time
from treadle_tools.memory import recall, remember
from treadle_tools.reports import Reports
from treadle_tools.shop import Shop
from treadle_tools.tables import Tables

__all__ = [
    "Folder",
    "Reports",
    "Shop",
    "Tables",
    "calculate",
    "current_time",
    "describe_data",
    "list_files",
    "query_data",
    "read_file",
    "recall",
    "remember",
    "search_files",
]

# These work under whatever the working folder is when they are called.
list_files = Folder().list_files
"""`Folder.list_files`, for the working folder."""
search_files = Folder().search_files
"""`Folder.search_files`, for the working folder."""
read_file = Folder().read_file
"""`Folder.read_file`, for the working folder."""
describe_data = Tables().describe_data
"""`Tables.describe_data`, for the working folder."""
query_data = Tables().query_data
"""`Tables.query_data`, for the working folder."""
