"""Stored records by number, and the metadata that says where they are."""
