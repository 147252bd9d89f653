"""From a query to its tools, whichever backends are up."""
