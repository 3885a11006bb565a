"""The routes of the DataArc SynData Toolkit's server, so that a client written for it runs."""
