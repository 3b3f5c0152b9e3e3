"""Reads a repo's files by ranges, and keeps none of them on disk."""
