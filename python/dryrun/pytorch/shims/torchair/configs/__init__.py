"""The shim of torchair.configs."""
