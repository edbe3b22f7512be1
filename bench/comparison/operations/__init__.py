"""The measurements of bench/operations."""
