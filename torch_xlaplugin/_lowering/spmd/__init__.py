"""Operators and guards for programs that run on several devices."""
