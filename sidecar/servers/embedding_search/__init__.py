"""The server type `embedding-search`: transcript segments in a Turso (libSQL) database."""

from sidecar.servers.embedding_search.server import EmbeddingSearch

__all__ = ["EmbeddingSearch"]
