"""Turns a chain of launches into a C++ library."""
