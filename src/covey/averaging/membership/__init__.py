"""Who is a member under a key, and which of them are live."""
