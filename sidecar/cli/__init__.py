"""A file for each command: it parses, wires and prints."""
