"""From a socket or a pipe to a server type, and back. Nothing here knows what a tool does."""
