"""Tests of the C++ library: its launcher, memory and instruction sets."""
