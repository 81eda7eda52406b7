"""Passes that take a plan and return a cheaper one."""
