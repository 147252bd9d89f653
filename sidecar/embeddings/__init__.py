"""Text to vectors, from an OpenAI-compatible API or a model in this process."""

from sidecar.embeddings.config import EmbeddingConfig
from sidecar.embeddings.embedder import Embedder
from sidecar.embeddings.provider import EmbeddingError, InputRefused, Vector

__all__ = ["Embedder", "EmbeddingConfig", "EmbeddingError", "InputRefused", "Vector"]
