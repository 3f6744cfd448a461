"""Rewriting a LangGraph program so that it runs on Treadle. The program is read, and never imported."""

from treadle.port.folder import PortedFile, port_folder
from treadle.port.leftovers import Leftover

__all__ = ["Leftover", "PortedFile", "port_folder"]
