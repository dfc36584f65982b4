"""The known messages, in one module for each source."""
