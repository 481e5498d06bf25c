"""One rank's process: start-up, the main loop, and its links to the HTTP process and to the other ranks."""
