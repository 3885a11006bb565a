"""Loading and adapting models, and the reference that they are compared with."""
