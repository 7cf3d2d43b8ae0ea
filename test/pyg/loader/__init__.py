"""Tests of `DataLoader`."""
