"""Recipes for serving frameworks, each through the framework's own extension point.

None takes effect until the user names it. docs/frameworks.md says how, and what each has run on.
"""
