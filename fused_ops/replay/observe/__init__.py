"""Watches an eager call, and traces the torch functions that it makes."""
