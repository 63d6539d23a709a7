"""Passes that turn autocast into explicit casts, and keep eager's roundings."""
