"""Fetchers: from stored-row numbers to fields, within a memory budget."""
