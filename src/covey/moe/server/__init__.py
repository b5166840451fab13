"""Hosting experts."""
