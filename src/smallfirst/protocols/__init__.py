"""Wire protocols. Each reads into `Request` and `Output`, and writes from them."""
