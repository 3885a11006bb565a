"""`trl-ext serve`: a queue of `trl-ext` commands, an API, and a page. The server's own process loads no model."""
