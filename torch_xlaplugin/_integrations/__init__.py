"""Support for other libraries."""
