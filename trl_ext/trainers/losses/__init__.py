"""The losses of the methods. Each declares its `Needs`, and calls functions from `trl_ext.objectives`."""
