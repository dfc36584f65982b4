"""Finds who built each loader, and where its user would type a change."""
