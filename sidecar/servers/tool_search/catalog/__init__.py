"""The in-memory read copy of the collection."""
