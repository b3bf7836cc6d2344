"""Sources: stored rows (readers), and which of them a source has (views)."""

from rowdeal.sources.source import Source, open, view_of

__all__ = ["Source", "open", "view_of"]
