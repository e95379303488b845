"""Speeding up other libraries, one file for each."""
