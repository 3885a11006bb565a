"""What runs in a helper's process, with the workspace as its working folder."""
