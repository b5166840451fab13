"""The event loop and the worker threads, and how other threads call them."""
