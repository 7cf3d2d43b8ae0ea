"""Tests of `patch`."""
