"""Pure functions from a query and a catalog to an order."""
