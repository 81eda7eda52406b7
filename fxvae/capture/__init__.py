"""Turns Dynamo's graph into a program: a functional ATen graph at one concrete shape.

May import ``ir`` and the layers below it. It knows no rules: the caller says which ops have one.
"""
