"""Turns a trace into a program that serves every batch up to a size."""
