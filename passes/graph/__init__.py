"""Reading and editing graphs. Nothing here is a pass."""
