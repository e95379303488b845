"""Pure functions that turn a request into tables of copies."""
