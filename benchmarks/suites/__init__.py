"""The cases. Every module here is imported, so a new suite is a new file that uses `@case`."""
