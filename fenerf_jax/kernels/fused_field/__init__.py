"""The field's forward pass as one Mosaic GPU kernel for Hopper.

`nets.field.evaluate_field` is its plain twin.
"""
