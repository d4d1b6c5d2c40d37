"""The parts of the pydantic-ai adapter. Each imports the SDK."""
