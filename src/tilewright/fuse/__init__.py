"""Turns independent launches into one."""
