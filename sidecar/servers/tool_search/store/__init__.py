"""The collection in Milvus: how it is reached, and what its rows hold."""
