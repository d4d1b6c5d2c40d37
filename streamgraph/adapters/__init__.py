"""Adapters for the agent runtimes that people already have. Each is a module, and imports its SDK only when used."""
