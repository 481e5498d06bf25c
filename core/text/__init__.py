"""Between text and tokens: the same for the HTTP server and for a Python program."""
