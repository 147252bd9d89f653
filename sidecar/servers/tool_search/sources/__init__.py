"""Filling the collection from files and live servers."""
