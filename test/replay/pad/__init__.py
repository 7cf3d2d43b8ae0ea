"""Tests of padding."""
