"""Tests of `Graph` and the sharing of its sort."""
